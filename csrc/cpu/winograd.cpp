// 3x3 convolutions by Winograd's F(4x4, 3x3), after Lavin and Gray: a patch of 6x6 pixels gives 4x4 results for 36
// multiplications instead of 144. Filters and patches are polynomials, which are multiplied at the points 0, ±kNear,
// ±kFar and infinity. These points lose fewer digits than the usual 1 and 2 do.
#include <ATen/Parallel.h>
#include <torch/library.h>

#include <atomic>
#include <numeric>

#include "../common/checks.h"
#include "tiles.h"

namespace torchdag {
namespace {

constexpr float kNear = 0.625f, kFar = 1.5f, kNear2 = kNear * kNear, kFar2 = kFar * kFar;
constexpr int64_t kPoints = 36, kMostPatches = 48;  // the latter of a block, which one thread transforms and multiplies
constexpr int64_t kCached = 3 << 16;                // numbers that stay in the second-level cache

// The compiler keeps arrays of these in registers, but not arrays of torch's class.
using Raw __attribute__((vector_size(sizeof(Vector)), aligned(sizeof(float)), may_alias)) = float;

C10_ALWAYS_INLINE Raw& raw(const float* place) { return *reinterpret_cast<Raw*>(const_cast<float*>(place)); }

struct OfFilter {
  static constexpr int kIn = 3, kOut = 6;
  static void apply(const Raw* g, Raw* out) {
    constexpr float kOfNear = 1 / (2 * kNear2 * (kNear2 - kFar2)), kOfFar = 1 / (2 * kFar2 * (kFar2 - kNear2));
    const Raw even_near = g[0] + g[2] * kNear2, even_far = g[0] + g[2] * kFar2;
    out[0] = g[0] * (1 / (kNear2 * kFar2)), out[5] = g[2];
    out[1] = (even_near + g[1] * kNear) * kOfNear, out[2] = (even_near - g[1] * kNear) * kOfNear;
    out[3] = (even_far + g[1] * kFar) * kOfFar, out[4] = (even_far - g[1] * kFar) * kOfFar;
  }
};

struct OfPatch {
  static constexpr int kIn = 6, kOut = 6;
  static void apply(const Raw* d, Raw* out) {
    const Raw even_near = d[4] - d[2] * kFar2, odd_near = d[3] - d[1] * kFar2;
    const Raw even_far = d[4] - d[2] * kNear2, odd_far = d[3] - d[1] * kNear2;
    out[0] = d[4] + d[0] * (kNear2 * kFar2) - d[2] * (kNear2 + kFar2);
    out[1] = even_near + odd_near * kNear, out[2] = even_near - odd_near * kNear;
    out[3] = even_far + odd_far * kFar, out[4] = even_far - odd_far * kFar;
    out[5] = d[5] + d[1] * (kNear2 * kFar2) - d[3] * (kNear2 + kFar2);
  }
};

struct OfProducts {
  static constexpr int kIn = 6, kOut = 4;
  static void apply(const Raw* m, Raw* out) {
    const Raw even_near = m[1] + m[2], odd_near = m[1] - m[2], even_far = m[3] + m[4], odd_far = m[3] - m[4];
    out[0] = m[0] + even_near + even_far, out[1] = odd_near * kNear + odd_far * kFar;
    out[2] = even_near * kNear2 + even_far * kFar2, out[3] = m[5] + odd_near * (kNear2 * kNear) + odd_far * (kFar2 * kFar);
  }
};

// Transforms the columns of a square and then its rows. The vectors of a square lie `down` and `across` apart.
template <typename Transform>
__attribute__((noinline, flatten)) void transform(const float* from, int64_t down, int64_t across, float* to,
                                                  int64_t pitch) {
  constexpr int kIn = Transform::kIn, kOut = Transform::kOut;
  Raw half[kOut][kIn], line[kIn], result[kOut];
  for (int x = 0; x < kIn; ++x, from += across) {
    each_sum<kIn, 1>([&](int y, int) { line[y] = raw(from + y * down); });
    Transform::apply(line, result);
    each_sum<kOut, 1>([&](int y, int) { half[y][x] = result[y]; });
  }
  for (int y = 0; y < kOut; ++y) {
    Transform::apply(half[y], result);
    each_sum<kOut, 1>([&](int x, int) { raw(to) = result[x], to += pitch; });
  }
}

void check_filters(const at::Tensor& b, const at::Tensor& filters) {
  for (const at::Tensor* tensor : {&b, &filters}) check_type("winograd: a filter", *tensor, at::kFloat, at::kCPU);
  TORCH_CHECK(b.dim() == 5 && b.numel() > 0 && b.size(0) == 1 && b.size(2) == 3 && b.size(3) == 3 && filters.dim() == 4 &&
                  filters.is_contiguous() && filters.size(1) == kPoints && filters.size(2) == b.size(1) &&
                  filters.size(3) > 0 && filters.size(3) % kLanes == 0 && filters.size(3) <= kPanel &&
                  filters.size(0) == at::divup(b.size(4), filters.size(3)),
              "winograd: the shapes ", b.sizes(), " and ", filters.sizes(), " of the filters do not fit");
}

void transform_filters(const at::Tensor& b, bool flipped, const at::Tensor& out, int64_t begin, int64_t end) {
  const int64_t inputs = b.size(1), columns = b.size(4), width = out.size(3), down = b.stride(2), along = b.stride(3),
                next = b.stride(4);
  for (int64_t task = begin; task < end; ++task) {
    const int64_t left = task / inputs * width, input = task % inputs;
    const float* from = b.const_data_ptr<float>() + input * b.stride(1);
    float taps[9][kPanel] = {};
    for (int64_t j = 0; j < std::min(width, columns - left); ++j) {
      each_sum<3, 3>([&](int y, int x) {
        taps[flipped ? 8 - 3 * y - x : 3 * y + x][j] = from[y * down + x * along + (left + j) * next];
      });
    }
    for (int64_t j = 0; j < width; j += kLanes) {
      float* to = floats(out) + left * kPoints * inputs + input * width + j;
      transform<OfFilter>(taps[0] + j, 3 * kPanel, kPanel, to, inputs * width);
    }
  }
}

void winograd_filters_cpu(const at::Tensor& b, bool flipped, const at::Tensor& out) {
  check_filters(b, out);
  at::parallel_for(0, out.size(0) * b.size(1), 64,
                   [&](int64_t begin, int64_t end) { transform_filters(b, flipped, out, begin, end); });
}

struct Convolution : GemmCall {
  const at::Tensor& filters;
  int64_t height = out.size(2), length = out.size(3), columns = out.size(4), inputs = a.size(4), width = filters.size(3);
  int64_t down = at::divup(height, 4), across = at::divup(length, 4), depth = at::divup(inputs, kLanes) * kLanes;

  struct Corner {
    int64_t image, y, x;
    int64_t in(const at::Tensor& tensor) const {
      return image * tensor.strides()[1] + y * tensor.strides()[2] + x * tensor.strides()[3];
    }
  };
  Corner corner(int64_t patch) const { return {patch / across / down, patch / across % down * 4, patch % across * 4}; }

  void transform_patch(Corner at, float* points, int64_t pitch) const {
    const float* first = floats(a) + at.in(a);
    const int64_t row = a.strides()[2], pixel = a.strides()[3], rows = height + 2 - at.y, pixels = length + 2 - at.x;
    for (int64_t c = 0; c < inputs; c += kLanes) {
      const int64_t lanes = std::min(kLanes, inputs - c);
      if (rows >= 6 && pixels >= 6 && lanes == kLanes) {
        transform<OfPatch>(first + c, row, pixel, points + c, pitch);
        continue;
      }
      alignas(Vector) float padded[6][6][kLanes];
      each_sum<6, 6>([&](int x, int y) {
        (y < rows && x < pixels ? Vector::loadu(first + y * row + x * pixel + c, lanes) : Vector(0.f)).store(padded[y][x]);
      });
      transform<OfPatch>(padded[0][0], 6 * kLanes, kLanes, points + c, pitch);
    }
  }

  // Writes a patch's results in the `count` columns of an epilogue. Gives NaN unless all were finite before that.
  __attribute__((flatten)) Vector finish_patch(Corner at, const float* products, int64_t pitch, const Epilogue& ending,
                                               int64_t count) const {
    // A pixel beyond the edge takes the place and the value of the last one within.
    const int64_t rows = std::min<int64_t>(4, height - at.y), last = std::min<int64_t>(3, length - 1 - at.x);
    const at::Tensor& first = start ? *start : out;
    int64_t start_rows[4], out_rows[4];
    for (int64_t x = 0; x < 4; ++x) {
      start_rows[x] = std::min(x, last) * first.strides()[3], out_rows[x] = std::min(x, last) * out.strides()[3];
    }
    const int64_t start_down = start ? first.strides()[2] : 0, out_down = out.strides()[2],
                  start_at = start ? at.in(first) : 0, out_at = at.in(out);
    Vector check(0.f);
    for (int64_t j = 0; j < count; j += kLanes) {
      alignas(Vector) float results[4][4][kLanes];
      transform<OfProducts>(products + j, 6 * pitch, pitch, results[0][0], kLanes);
      Epilogue own = ending.from_column(j);
      own.start += start_at, own.out += out_at;
      for (int64_t y = 0; y < rows; ++y, own.start += start_down, own.out += out_down) {
        Vector sums[4][1];
        each_sum<4, 1>([&](int x, int) { sums[x][0] = Vector::loadu(results[y][std::min<int64_t>(x, last)]); });
        check += ((sums[0][0] + sums[1][0]) + (sums[2][0] + sums[3][0])) * 0.f;
        j + kLanes <= count ? own.finish(sums, start_rows, out_rows, kLanes)
                            : own.finish(sums, start_rows, out_rows, count - j);
      }
    }
    return check;
  }

  // `count` patches from `first` on, in the panels from `panel` to `end`. Tells whether all results were finite.
  bool convolve(int64_t first, int64_t count, int64_t panel, int64_t end) const {
    // One more vector, so that the points do not share cache sets.
    const int64_t in_pitch = count * depth + kLanes, out_pitch = count * width + kLanes;
    thread_local std::vector<Vector> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), kPoints * (in_pitch + out_pitch) / kLanes));
    float *points = reinterpret_cast<float*>(scratch.data()), *products = points + kPoints * in_pitch;
    std::vector<int64_t> channels(inputs);
    std::iota(channels.begin(), channels.end(), 0);
    int64_t in_rows[kMostPatches], out_rows[kMostPatches];
    for (int64_t i = 0; i < count; ++i) {
      in_rows[i] = i * depth, out_rows[i] = i * width;
      transform_patch(corner(first + i), points + in_rows[i], in_pitch);
    }
    Vector check(0.f);
    for (; panel < end; ++panel) {
      const int64_t used = std::min(width, columns - panel * width);
      for (int64_t point = 0; point < kPoints; ++point) {
        const float* weights = floats(filters) + (panel * kPoints + point) * inputs * width;
        Tiles tiles{points + point * in_pitch, weights, in_rows, out_rows, out_rows, channels.data(), width, inputs};
        tiles.width = at::divup(used, kLanes) * kLanes, tiles.epilogue.out = products + point * out_pitch;
        tiles.ahead = reinterpret_cast<const char*>(weights + inputs * width);
        tiles.ahead_step = at::divup(width * sizeof(float), at::divup(count, 6));
        tiles.multiply(count, false);
      }
      const Epilogue ending = epilogue(0).from_column(panel * width);
      for (int64_t i = 0; i < count; ++i) {
        check += finish_patch(corner(first + i), products + out_rows[i], out_pitch, ending, used);
      }
    }
    return !check.has_inf_nan();
  }
};

// Its arguments are the filters, and those of gemm but the last.
void winograd_cpu(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const GemmCall call(torch::jit::last(*stack, kGemmArguments - 1));
  const at::Tensor &a = call.a, &out = call.out, filters = torch::jit::peek(*stack, 0, kGemmArguments).toTensor();
  torch::jit::drop(*stack, kGemmArguments);
  check_filters(call.b, filters);
  TORCH_CHECK(out.dim() == 5 && a.dim() == 7 && (a.size(4) == 1 || a.stride(4) == 1) && a.stride(2) == a.stride(5) &&
                  a.stride(3) == a.stride(6),
              "winograd: a must be the 3x3 windows of a channels-last blob, one pixel apart");
  const Convolution convolution{call, filters};
  const int64_t patches = out.size(1) * convolution.down * convolution.across, panels = filters.size(0),
                threads = at::get_num_threads();
  // Filters that outgrow the cache are read again for each block, so then blocks are larger.
  const bool are_cached = filters.numel() <= kCached;
  int64_t blocks = at::divup(patches, are_cached ? kMostPatches / 2 : kMostPatches);
  // Threads share a few patches by panels, if those come out even.
  if ((are_cached && blocks > 1) || blocks * panels % threads) {
    blocks = std::min(patches, at::divup(blocks, threads) * threads);
  }
  std::atomic<bool> is_finite = true;
  at::parallel_for(0, blocks * panels, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin, count; task < end; task += count) {
      const int64_t block = task / panels, first = block * patches / blocks, panel = task % panels;
      count = std::min(panels - panel, end - task);
      if (!convolution.convolve(first, (block + 1) * patches / blocks - first, panel, panel + count)) is_finite = false;
    }
  });
  // The transforms spread an infinity or a NaN over its whole patch.
  if (!is_finite) call.run();
}

}  // namespace

TORCH_LIBRARY_IMPL(torchdag, CPU, library) {
  library.impl("winograd_filters", TORCH_FN(winograd_filters_cpu));
  library.impl("winograd", torch::CppFunction::makeFromBoxedFunction<&winograd_cpu>());
}

}  // namespace torchdag
