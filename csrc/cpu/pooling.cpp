// Max pooling of float32 blobs whose channels lie side by side. A float32 winner is its place in the window, row by
// row, which is the faster form. An int64 winner is its index in the plane, as in torch.
#include <ATen/Parallel.h>
#include <torch/library.h>

#include <cfloat>
#include <cmath>
#include <type_traits>

#include "../common/checks.h"

namespace torchdag {
namespace {

#ifdef __AVX512F__
constexpr int64_t kLanes = 16;
#else
constexpr int64_t kLanes = 8;
#endif
constexpr int64_t kWorkPerThread = 1 << 16;
constexpr int64_t kMostPlaces = 1 << 24;  // that float32 can count

// (N, C, H, W).
template <typename T>
struct Blob {
  Blob(const at::Tensor& tensor, const at::Tensor& like) {
    check_type("max_pool: a blob", tensor, c10::CppTypeToScalarType<T>::value, at::kCPU);
    TORCH_CHECK(tensor.dim() == 4 && like.dim() == 4 && tensor.sizes().slice(0, 2) == like.sizes().slice(0, 2) &&
                    (tensor.stride(1) == 1 || tensor.size(1) == 1),
                "max_pool: the blobs need four axes, one batch size, and the same channels side by side");
    data = const_cast<T*>(tensor.const_data_ptr<T>()), strides = tensor.strides();
  }
  T* at(int64_t n, int64_t y, int64_t x) const { return data + n * strides[0] + y * strides[2] + x * strides[3]; }

  T* data;
  at::IntArrayRef strides;
};

// `window` is the height and width of the kernel, of the stride and of the pad.
struct Windows {
  Windows(at::IntArrayRef window, const at::Tensor& bottom, const at::Tensor& top)
      : window(window), sizes(bottom.sizes()) {
    TORCH_CHECK(window.size() == 6, "max_pool: a window takes six numbers");
    for (int axis = 0; axis < 2; ++axis) {
      const int64_t kernel = window[axis], stride = window[2 + axis], pad = window[4 + axis], count = top.size(2 + axis);
      TORCH_CHECK(pad >= 0 && pad < kernel && kernel <= kMostPlaces / (axis ? window[0] : 1) && stride > 0 &&
                      count > 0 && count - 1 <= kHuge / stride,
                  "max_pool: the kernel, stride and pad ", window, " are out of range for a top of shape ", top.sizes());
    }
  }

  // Calls body(y, x, place) for each element of the bottom under a top's element, or for `most` on each axis.
  template <typename Body>
  void each(int64_t row, int64_t column, const Body& body, int64_t most = kHuge) const {
    const int64_t top = row * window[2] - window[4], left = column * window[3] - window[5];
    const int64_t first_y = std::max<int64_t>(top, 0), first_x = std::max<int64_t>(left, 0);
    const int64_t bottom = std::min({top + window[0], sizes[2], first_y + most});
    const int64_t right = std::min({left + window[1], sizes[3], first_x + most});
    for (int64_t y = first_y; y < bottom; ++y) {
      for (int64_t x = first_x; x < right; ++x) body(y, x, (y - top) * window[1] + x - left);
    }
  }

  at::IntArrayRef window, sizes;
};

template <int64_t Lanes, bool KeepsWinners, typename Winner>
void pool_row(Blob<float> bottom, Windows windows, Blob<float> top, Blob<Winner> winners, int64_t n, int64_t row,
              int64_t columns) {
  using Vector __attribute__((vector_size(Lanes * sizeof(float)), aligned(sizeof(float)), may_alias)) = float;
  using Counts __attribute__((vector_size(Lanes * sizeof(int32_t)))) = int32_t;
  using Winners __attribute__((vector_size(Lanes * sizeof(Winner)), aligned(sizeof(Winner)), may_alias)) = Winner;
  const int64_t channels = windows.sizes[1], width = windows.sizes[3];
  const auto count = [&](int64_t y, int64_t x, int64_t place) {
    return int32_t(std::is_same_v<Winner, float> ? place : y * width + x);
  };
  for (int64_t column = 0; column < columns; ++column) {
    float start = -FLT_MAX;  // for a window beyond the bottom, as in Caffe
    int32_t first = -1;
    const auto begin = [&](int64_t y, int64_t x, int64_t place) { start = -INFINITY, first = count(y, x, place); };
    windows.each(row, column, begin, 1);
    for (int64_t next = 0; next < channels; next += Lanes) {
      const int64_t channel = std::min(next, channels - Lanes);  // the last vector overlaps the one before
      Vector best = Vector{} + start;
      Counts winner = Counts{} + first;
      windows.each(row, column, [&](int64_t y, int64_t x, int64_t place) {
        const Vector value = *reinterpret_cast<const Vector*>(bottom.at(n, y, x) + channel);
        const int32_t here = count(y, x, place);
        winner = (value > best) | (value != value) ? Counts{} + here : winner;
        best = (value > best) | (value != value) ? value : best;
      });
      if (KeepsWinners) {
        *reinterpret_cast<Winners*>(winners.at(n, row, column) + channel) = __builtin_convertvector(winner, Winners);
      }
      *reinterpret_cast<Vector*>(top.at(n, row, column) + channel) = best;
    }
  }
}

template <bool KeepsWinners, typename Winner>
void pool(const at::Tensor& bottom, at::IntArrayRef window, const at::Tensor& out, const at::Tensor& winners) {
  const Blob<float> from(bottom, out), to(out, bottom);
  const Blob<Winner> places(winners, out);
  TORCH_CHECK(winners.sizes() == out.sizes(), "max_pool: the winners need the top's shape");
  TORCH_CHECK((std::is_same_v<Winner, float>) || bottom.size(2) * bottom.size(3) <= INT32_MAX,
              "max_pool: the plane is too large for its indices");
  check_writable("max_pool: out", out);
  check_writable("max_pool: winners", winners);
  const Windows windows(window, bottom, out);
  if (out.numel() == 0) return;
  auto run = pool_row<kLanes, KeepsWinners, Winner>;  // with the widest vector that the channels fill
  if (bottom.size(1) < kLanes) run = pool_row<kLanes / 2, KeepsWinners, Winner>;
  if (bottom.size(1) < kLanes / 2) run = pool_row<1, KeepsWinners, Winner>;
  const int64_t rows = out.size(2), columns = out.size(3);
  const int64_t grain = kWorkPerThread / (columns * out.size(1)) / (window[0] * window[1]);
  at::parallel_for(0, out.size(0) * rows, grain, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) run(from, windows, to, places, index / rows, index % rows, columns);
  });
}

void max_pool(const at::Tensor& bottom, at::IntArrayRef window, const at::Tensor& out,
              const std::optional<at::Tensor>& winners) {
  if (!winners) return pool<false, float>(bottom, window, out, out);
  if (winners->scalar_type() == at::kLong) return pool<true, int64_t>(bottom, window, out, *winners);
  pool<true, float>(bottom, window, out, *winners);
}

// As in torch, an index may lie anywhere in its plane, and -1 stands for none.
void add_at_indices(const at::Tensor& top_diff, const at::Tensor& winners, const at::Tensor& out) {
  const Blob<float> from(top_diff, out), to(out, top_diff);
  const Blob<int64_t> indices(winners, out);
  TORCH_CHECK(out.is_contiguous(at::MemoryFormat::ChannelsLast), "max_pool: with indices, out must have no gaps");
  if (out.numel() == 0) return;
  const int64_t channels = out.size(1), plane = out.size(2) * out.size(3);
  at::parallel_for(0, out.size(0), kWorkPerThread / (channels * plane), [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      float* sums = to.at(n, 0, 0);
      std::fill_n(sums, channels * plane, 0.f);
      for (int64_t row = 0; row < top_diff.size(2); ++row) {
        for (int64_t column = 0; column < top_diff.size(3); ++column) {
          const float* diff = from.at(n, row, column);
          const int64_t* index = indices.at(n, row, column);
          for (int64_t c = 0; c < channels; ++c) {
            if (C10_LIKELY(uint64_t(index[c]) < uint64_t(plane))) {
              sums[index[c] * channels + c] += diff[c];
            } else {
              TORCH_CHECK_INDEX(index[c] == -1, "max_pool: the index ", index[c], " is outside a plane of ", plane);
            }
          }
        }
      }
    }
  });
}

void max_pool_backward(const at::Tensor& top_diff, const at::Tensor& winners, at::IntArrayRef window,
                       const at::Tensor& out) {
  TORCH_CHECK(winners.sizes() == top_diff.sizes(), "max_pool: the winners need the top's shape");
  check_writable("max_pool: out", out);
  if (winners.scalar_type() == at::kLong) return add_at_indices(top_diff, winners, out);
  const Blob<float> from(top_diff, out), to(out, top_diff), places(winners, out);
  const Windows windows(window, out, top_diff);
  if (out.numel() == 0) return;
  const int64_t channels = out.size(1), height = out.size(2), width = out.size(3);
  at::parallel_for(0, out.size(0), kWorkPerThread / (channels * height * width), [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      int64_t cleared = 0;
      const auto clear_rows = [&](int64_t until) {  // just before they are added to, so that they are in cache
        for (; cleared < std::min(until, height); ++cleared) {
          for (int64_t x = 0; x < width; ++x) std::fill_n(to.at(n, cleared, x), channels, 0.f);
        }
      };
      for (int64_t row = 0; row < top_diff.size(2); ++row) {
        clear_rows(row * window[2] - window[4] + window[0]);
        for (int64_t column = 0; column < top_diff.size(3); ++column) {
          const float *diff = from.at(n, row, column), *winner = places.at(n, row, column);
          windows.each(row, column, [&](int64_t y, int64_t x, float place) {
            float* sum = to.at(n, y, x);
            _Pragma("omp simd") for (int64_t c = 0; c < channels; ++c) {
              const float value = diff[c];
              sum[c] += winner[c] == place ? value : 0.f;
            }
          });
        }
      }
      clear_rows(height);
    }
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(torchdag, CPU, library) {
  library.impl("max_pool", TORCH_FN(max_pool));
  library.impl("max_pool_backward", TORCH_FN(max_pool_backward));
}

}  // namespace torchdag
