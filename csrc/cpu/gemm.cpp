// Float32 matrix products whose rows and depth may each span several strided axes, so that a convolution is one on a
// view of its input. It has none of a BLAS library's set-up cost.
#include <ATen/Parallel.h>
#include <c10/util/Unroll.h>
#include <torch/library.h>

#include <array>
#include <numeric>
#include <utility>

#include "../common/checks.h"
#include "axes.h"
#include "tiles.h"

namespace torchdag {
namespace {

constexpr int64_t kMostRows = 8;
constexpr int64_t most_rows(int64_t vectors) { return vectors == kVectors ? 6 : kMostRows; }
constexpr int64_t kDepth = 1024, kShortDepth = 128;  // rows of b that are multiplied at a time
constexpr int64_t kChunk = kDepth * 4 * kLanes;      // numbers of b that stay in the second-level cache together
constexpr int64_t kBlock = 1 << 14;                  // numbers of a that meet one panel after the other
constexpr int64_t kTableRows = 96;                  // rows whose offsets are worked out at a time
constexpr int64_t kCopiedRows = 48;                  // of a block of a that is copied
constexpr int64_t kProductsPerThread = 1 << 20;      // fewer are over before their result has moved between caches
constexpr int64_t kFewRows = 6;                      // for so few, transposing b takes longer than multiplying
constexpr int64_t kLoadCost = 8;                     // in products, of one whose factors both have to be fetched

// For a tile whose last vector is not full. Apart from the others, it does not make their sums leave the registers.
template <int Rows>
__attribute__((noinline, flatten)) void finish_narrow(const Tiles& tile, const float* by_columns) {
  for (int64_t j = 0; j < tile.width; j += kLanes, by_columns += Rows * kLanes) {
    Vector sums[Rows][1];
    each_sum<Rows, 1>([&](int r, int) { sums[r][0] = Vector::loadu(by_columns + r * kLanes); });
    tile.epilogue.from_column(j).finish(sums, tile.start_rows, tile.out_rows, std::min(kLanes, tile.width - j));
  }
}

// A depthwise tile of several vectors must fill them all.
template <int Rows, int Vectors, bool Depthwise>
__attribute__((flatten)) void multiply_tile(const Tiles& tile) {
  Vector sums[Rows][kVectors];  // gcc would keep an array of single vectors in memory
  const float* a[Rows];
  each_sum<Rows, Vectors>([&](int r, int v) { sums[r][v] = Vector(0.f); });
  each_sum<Rows, 1>([&](int r, int) {
    a[r] = tile.a + tile.a_rows[r];
    asm("" : "+r"(a[r]));  // or the compiler takes the sum apart again, and runs out of registers
  });
  const float* b = tile.b;
  const char* ahead = tile.ahead;
  const int64_t *k = tile.a_depth, *end = k + tile.depth, lanes = Vectors == 1 ? tile.width : kLanes;
  do {
    // With a single vector, fetching a already takes longer than multiplying does.
    if (!Depthwise && Vectors > 1) __builtin_prefetch(ahead += tile.ahead_step, 0, 2);
    each_sum<Vectors, Rows>([&](int v, int r) {
      const Vector left = Depthwise ? Vector::loadu(a[r] + *k + v * kLanes, lanes) : Vector(a[r][*k]);
      sums[r][v] = at::vec::fmadd(left, Vector::loadu(b + v * kLanes), sums[r][v]);
    });
    b += tile.b_row;
  } while (++k != end);
  if (tile.width == Vectors * kLanes) return tile.epilogue.finish<Vectors>(sums, tile.start_rows, tile.out_rows, kLanes);
  float by_columns[Vectors * Rows * kLanes];
  each_sum<Rows, Vectors>([&](int r, int v) { sums[r][v].store(by_columns + (v * Rows + r) * kLanes); });
  finish_narrow<Rows>(tile, by_columns);
}

template <bool Depthwise, size_t... Index>
constexpr auto tile_kernels(std::index_sequence<Index...>) {
  return std::array{&multiply_tile<std::min<int64_t>(Index / kVectors + 1, most_rows(Index % kVectors + 1)),
                                   Index % kVectors + 1, Depthwise>...};
}
constexpr std::make_index_sequence<kMostRows * kVectors> kTileSizes;
constexpr std::array kTileKernels{tile_kernels<false>(kTileSizes), tile_kernels<true>(kTileSizes)};

// Copies `depth` rows of `width` columns to a panel whose rows are `pitch` apart, with zeros to fill the last vector.
__attribute__((flatten)) void pack_panel(const float* b, const int64_t* rows, int64_t column, bool transposed,
                                         int64_t depth, int64_t width, float* panel, int64_t pitch) {
  for (int64_t k = 0; column == 1 && k < depth; ++k) {
    for (int64_t j = 0; j < width; j += kLanes)
      Vector::loadu(b + rows[k] + j, std::min(kLanes, width - j)).store(panel + k * pitch + j);
  }
  for (int64_t j = 0; column != 1 && j < width; j += kLanes, b += kLanes * column) {
    const int64_t count = std::min(kLanes, width - j);
    int64_t k = 0;
    for (; transposed && k + kLanes <= depth; k += kLanes) {
      float padded[kLanes * kLanes];
      const float* square = b + rows[k];
      if (count < kLanes) {
        for (int64_t i = 0; i < kLanes; ++i) {
          (i < count ? Vector::loadu(square + i * column) : Vector(0.f)).store(padded + i * kLanes);
        }
        square = padded;
      }
      at::vec::transpose_mxn<float, kLanes, kLanes>(square, count < kLanes ? kLanes : column, panel + k * pitch + j, pitch);
    }
    for (; k < depth; ++k) {
      for (int64_t i = 0; i < kLanes; ++i) panel[k * pitch + j + i] = i < count ? b[rows[k] + i * column] : 0.f;
    }
  }
}

// The dot products of a with `count` columns of b, which lie `column` apart. All of them are contiguous.
__attribute__((flatten)) Vector dot_products(const float* a, const float* b, int64_t column, int64_t count, int64_t depth) {
  constexpr c10::ForcedUnroll<kLanes> each_column;  // so that the sums stay in registers
  Vector sums[kLanes];
  const float* columns[kLanes];
  each_column([&](int64_t i) { sums[i] = Vector(0.f), columns[i] = b + std::min(i, count - 1) * column; });
  const auto add = [&](int64_t k, int64_t lanes) {
    const Vector left = Vector::loadu(a + k, lanes);
    each_column([&](int64_t i) { sums[i] = at::vec::fmadd(left, Vector::loadu(columns[i] + k, lanes), sums[i]); });
  };
  int64_t k = 0;
  for (; k + kLanes <= depth; k += kLanes) add(k, kLanes);
  if (k < depth) add(k, depth - k);
  // Transposed, the lanes of each sum lie in different vectors, which add up all at once.
  float square[kLanes * kLanes], transposed[kLanes * kLanes];
  each_column([&](int64_t i) { sums[i].store(square + i * kLanes); });
  at::vec::transpose_mxn<float, kLanes, kLanes>(square, kLanes, transposed, kLanes);
  Vector total(0.f);
  each_column([&](int64_t i) { total += Vector::loadu(transposed + i * kLanes); });
  return total;
}

// For a chunk of b and a block of a, which are too large for some threads' stacks.
float* scratch() {
  thread_local std::vector<Vector> memory((kChunk + kShortDepth * kCopiedRows) / kLanes);
  return reinterpret_cast<float*>(memory.data());
}

// All that follows from the sizes and strides is worked out once, however often it runs.
struct Product : GemmCall {
  int64_t row_axes = out.dim() - 2, depth_axes = a.dim() - 1 - row_axes - depthwise;
  bool is_packed = b.dim() == depth_axes + 3;
  Axes a_rows{a, 1, row_axes}, start_rows{start ? *start : out, 1, row_axes}, out_rows{out, 1, row_axes};
  Axes a_depth{a, 1 + row_axes, depth_axes, flipped}, b_depth{b, 1 + is_packed, depth_axes};
  int64_t groups = out.size(0), columns = out.size(-1), rows = out.numel() / groups / columns;
  int64_t depth = c10::multiply_integers(a.sizes().slice(1 + row_axes, depth_axes));
  int64_t vectors = at::divup(columns, kLanes), column = b.strides().back();
  int64_t width = is_packed ? b.size(-1) : at::divup(vectors, at::divup(vectors, kVectors)) * kLanes;  // of a panel

  bool by_dots =
      rows <= kFewRows && depth >= kLanes && a_depth.is_dense() && b_depth.is_dense() && !depthwise && !is_packed;
  // Rows of memory that lie far apart compete for the same cache sets, which matters once they are read again.
  bool copies_a = a_rows.is_dense() && a_depth.last_stride() >= 256 && columns > width && !depthwise;
  bool is_scattered = b_depth.last_stride() > 4 * kPanel && rows > 3 * kMostRows && !depthwise;
  bool copies_b = !is_packed && (column != 1 || columns % kLanes || !b_depth.is_even() || is_scattered);

  // A chunk is `stretch` of b's rows by `across` columns, and meets a `block` of a's rows at a time.
  // Where the next row of a lies in the same cache line, that line must still be there, so the stretch is short.
  int64_t stretches = at::divup(depth, a_rows.last_stride() == 1 || depthwise ? kShortDepth : kDepth);
  int64_t stretch = std::min(depth, at::divup(depth, stretches * kLanes) * kLanes);
  int64_t across = is_packed && stretches > 1 ? width : kChunk / stretch / width * width;
  int64_t block = copies_a ? kCopiedRows : std::clamp<int64_t>(kBlock / stretch / 24 * 24, 24, kTableRows);
  double work = double(groups) * rows * depth * vectors * kLanes * (by_dots || depthwise ? kLoadCost : 1);

  void run() const {
    const int64_t threads =
        work < 2 * kProductsPerThread ? 1 : std::min<double>(work / kProductsPerThread, at::get_num_threads());
    if (threads == 1) {
      for (int64_t group = 0; group < groups; ++group) multiply(group, 0, rows, 0, columns);
      return;
    }
    const int64_t share = by_dots ? at::divup(vectors, threads) * kLanes : width, panels = at::divup(columns, share);
    // A thread that keeps to its rows finds them in its own cache, but has to read every panel, and maybe copy it.
    const bool by_rows = rows >= 192 * threads || (!copies_b && (depthwise ? rows >= 24 : 3 * rows >= columns));
    const int64_t parts = std::min(rows, threads / std::gcd(threads, by_rows ? groups : groups * panels));
    const int64_t tasks = groups * parts * panels;
    at::parallel_for(0, tasks, at::divup(tasks, threads), [&](int64_t begin, int64_t end) {
      for (int64_t task = begin, count; task < end; task += count) {
        const int64_t panel = task % panels, part = task / panels % parts;
        count = std::min(panels - panel, end - task);
        multiply(task / panels / parts, part * rows / parts, (part + 1) * rows / parts, panel * share,
                 std::min((panel + count) * share, columns));
      }
    });
  }

  // One group's rows from `top` to `bottom`, in the columns from `left` to `right`.
  void multiply(int64_t group, int64_t top, int64_t bottom, int64_t left, int64_t right) const {
    if (by_dots) return multiply_by_dots(group, top, bottom, left, right);
    for (; left < right; left += across) {
      for (int64_t k = 0; k < depth; k += stretch)
        multiply_chunk(group, top, bottom, left, std::min(across, right - left), k);
    }
  }

  // The same for `count` columns, and a stretch of b's rows from `k` on.
  void multiply_chunk(int64_t group, int64_t top, int64_t bottom, int64_t left, int64_t count, int64_t k) const {
    int64_t a_table[kTableRows], start_table[kTableRows], out_table[kTableRows], depth_table[kDepth],
        copy_table[kShortDepth];
    const int64_t length = std::min(stretch, depth - k);
    int64_t b_row = b_depth.last_stride(), b_column = is_packed ? depth : column;  // the latter from panel to panel
    const float* panels = floats(b) + group * b.strides()[0] + left * b_column;
    if (copies_b) {
      b_depth.offsets(k, length, depth_table);
      for (int64_t j = 0; j < count; j += width) {
        pack_panel(panels + j * column, depth_table, column, b_depth.is_dense(), length, std::min(width, count - j),
                   scratch() + j * length, width);
      }
      panels = scratch(), b_row = width, b_column = length;
    } else {
      panels += k * b_row;
    }
    a_depth.offsets(k, length, depth_table);
    for (int64_t i = 0; copies_a && i < length; ++i) copy_table[i] = i * block;

    Epilogue ending = epilogue(group).from_column(left);
    if (k > 0) ending.start = ending.out, ending.shift = nullptr;
    if (k + length < depth) ending.slope = nullptr, ending.low = -INFINITY, ending.high = INFINITY;
    Tiles tiles{};
    tiles.a_depth = copies_a ? copy_table : depth_table, tiles.b_row = b_row, tiles.depth = length,
    tiles.fetches_out = true;
    // Packed chunks follow each other in memory, so the next is fetched while the rows meet this one.
    tiles.ahead = reinterpret_cast<const char*>(panels + (is_packed ? count * length : 0));
    tiles.ahead_step = is_packed ? at::divup(width * sizeof(float), at::divup(bottom - top, most_rows(width / kLanes))) : 0;
    for (int64_t row = top, height; row < bottom; row += height) {
      height = std::min(bottom - row < 36 ? 36 : block, bottom - row);  // so that no sliver is left over
      const float* first = floats(a) + group * a.strides()[0];
      if (copies_a) {
        pack_panel(first + row, depth_table, 1, false, length, height, scratch() + kChunk, block);
        first = scratch() + kChunk;
      }
      a_rows.offsets(copies_a ? 0 : row, height, a_table);
      out_rows.offsets(row, height, out_table);
      if (k == 0 && start) start_rows.offsets(row, height, start_table);
      for (int64_t j = 0; j < count; j += width) {
        tiles.a = first + (depthwise ? left + j : 0), tiles.b = panels + j * b_column;
        tiles.width = std::min(width, count - j), tiles.epilogue = ending.from_column(j);
        tiles.a_rows = a_table, tiles.out_rows = out_table, tiles.start_rows = k ? out_table : start_table;
        tiles.multiply(height, depthwise);
      }
    }
  }

  // As `multiply`, for a contiguous depth. It reads b where that lies.
  void multiply_by_dots(int64_t group, int64_t top, int64_t bottom, int64_t left, int64_t right) const {
    const float *first_row = floats(a) + group * a.strides()[0], *first_column = floats(b) + group * b.strides()[0];
    const Epilogue ending = epilogue(group);
    for (int64_t j = left; j < right; j += kLanes) {
      const int64_t count = std::min(kLanes, right - j);
      for (int64_t row = top; row < bottom; ++row) {
        Vector sums[1][1] = {
            {dot_products(first_row + a_rows.offset(row), first_column + j * column, column, count, depth)}};
        const int64_t start_row = start_rows.offset(row), out_row = out_rows.offset(row);
        ending.from_column(j).finish(sums, &start_row, &out_row, count);
      }
    }
  }
};

void gemm_cpu(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  bind_gemm(torch::jit::last(*stack, kGemmArguments))();
  torch::jit::drop(*stack, kGemmArguments);
}

}  // namespace

void Tiles::multiply(int64_t rows, bool depthwise) {
  if (const int64_t whole = width / kLanes * kLanes; depthwise && whole > 0 && whole < width) {
    Tiles rest = *this;
    rest.a += whole, rest.b += whole, rest.width -= whole, rest.epilogue = epilogue.from_column(whole), width = whole;
    rest.multiply(rows, true);
  }
  const int64_t vectors = at::divup(width, kLanes);
  // The tiles are equally high, since a low one cannot keep the multipliers busy.
  const uint32_t count = vectors == kVectors ? at::divup(rows, most_rows(kVectors)) : at::divup(rows, kMostRows);
  const uint32_t least = uint32_t(rows) / count, higher = uint32_t(rows) % count;
  for (uint32_t tile = 0; tile < count; ++tile) {
    const int64_t height = least + (tile < higher);
    for (int64_t r = 0; fetches_out && r < height; ++r) {
      for (int64_t j = 0; j < width; j += 16) {
        __builtin_prefetch(epilogue.out + out_rows[r] + j, 1);
        if (epilogue.start) __builtin_prefetch(epilogue.start + start_rows[r] + j);
      }
    }
    kTileKernels[depthwise][(height - 1) * kVectors + vectors - 1](*this);
    a_rows += height, start_rows += height, out_rows += height, ahead += ahead_step * depth;
  }
}

GemmCall::GemmCall(Arguments its)
    : a(its[0].toTensor()), b(its[1].toTensor()), start(its[2].toOptional<at::Tensor>()), flipped(its[3].toInt()),
      out(its[4].toTensor()), scale(its[5].toOptional<at::Tensor>()), shift(its[6].toOptional<at::Tensor>()),
      slope(its[7].toOptional<at::Tensor>()), low(its[8].toOptional<double>().value_or(-INFINITY)),
      high(its[9].toOptional<double>().value_or(INFINITY)), depthwise(its.size() == kGemmArguments && its[10].toBool()) {
  const at::Tensor& first = start ? *start : out;
  for (const at::Tensor& tensor : {a, b, out, first}) check_type("gemm: a matrix", tensor, at::kFloat, at::kCPU);
  check_writable("gemm: out", out);
  const int64_t row_axes = out.dim() - 2, depth_axes = a.dim() - 1 - row_axes - depthwise;
  const bool is_packed = b.dim() == depth_axes + 3;
  TORCH_CHECK(row_axes > 0 && depth_axes > 0 && b.dim() == depth_axes + 2 + is_packed && a.numel() > 0 && out.numel() > 0 &&
                  a.sizes().slice(0, 1 + row_axes) == out.sizes().slice(0, 1 + row_axes) && b.size(0) == a.size(0) &&
                  a.sizes().slice(1 + row_axes, depth_axes) == b.sizes().slice(1 + is_packed, depth_axes) &&
                  first.sizes() == out.sizes() && (!depthwise || a.size(-1) == out.size(-1)) &&
                  (is_packed ? b.size(1) * b.size(-1) >= out.size(-1) : b.size(-1) == out.size(-1)),
              "gemm: the shapes ", a.sizes(), ", ", b.sizes(), " and ", out.sizes(), " do not fit");
  TORCH_CHECK(!is_packed || (b.is_contiguous() && b.size(-1) % kLanes == 0 && b.size(-1) <= kPanel),
              "gemm: panels must be contiguous, and up to ", kVectors, " vectors of ", kLanes, " wide");
  TORCH_CHECK(flipped >= 0 && flipped <= depth_axes, "gemm: cannot flip ", flipped, " of ", depth_axes, " axes");
  const auto is_dense = [&](const at::Tensor& tensor) { return out.size(-1) == 1 || tensor.strides().back() == 1; };
  TORCH_CHECK(is_dense(out) && is_dense(first) && (!depthwise || is_dense(a)), "gemm: the columns must lie side by side");
  for (const OptionalTensor* numbers : {&scale, &shift, &slope}) {
    if (!*numbers) continue;
    check_type("gemm: a scale, shift or slope", **numbers, at::kFloat, at::kCPU);
    TORCH_CHECK((*numbers)->sizes() == at::IntArrayRef({out.size(0), out.size(-1)}) && is_dense(**numbers),
                "gemm: a scale, shift or slope needs a contiguous row for each group");
  }
}

Epilogue GemmCall::epilogue(int64_t group) const {
  const auto of = [&](const OptionalTensor& it) { return it ? floats(*it) + group * it->strides()[0] : nullptr; };
  return {of(scale), of(shift), of(slope), of(start), floats(out) + group * out.strides()[0], low, high};
}

void GemmCall::run() const { Product{*this}.run(); }

BoundKernel bind_gemm(Arguments arguments) {
  return [product = Product{GemmCall(arguments)}] { product.run(); };
}

TORCH_LIBRARY_IMPL(torchdag, CPU, library) { library.impl("gemm", torch::CppFunction::makeFromBoxedFunction<&gemm_cpu>()); }

}  // namespace torchdag
