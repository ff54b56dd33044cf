// Float32 matrix products whose rows and depth may each span several strided axes, so that a convolution is one on a
// view of its input. It has none of a BLAS library's set-up cost, and keeps no packed copy from one call to the next.
#include <ATen/Parallel.h>
#include <ATen/cpu/vec/vec.h>
#include <c10/util/Unroll.h>
#include <torch/library.h>

#include <array>
#include <numeric>
#include <utility>

#include "../common/checks.h"
#include "axes.h"

namespace torchdag {
namespace {

using Vector = at::vec::Vectorized<float>;
constexpr int64_t kLanes = Vector::size();
// A tile of sums fills the registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
constexpr int64_t kVectors = kLanes == 16 ? 4 : 2, kMostRows = 8;
constexpr int64_t most_rows(int64_t vectors) { return vectors == kVectors ? 6 : kMostRows; }
constexpr int64_t kDepth = 1024, kShortDepth = 256;  // rows of a panel of b that stay in cache together
constexpr int64_t kTableRows = 192;                  // rows whose offsets are worked out at a time
constexpr int64_t kProductsPerThread = 1 << 20;      // fewer are over before their result has moved between caches
constexpr int64_t kFewRows = 6;                      // for so few, transposing b takes longer than multiplying
constexpr int64_t kDotCost = 8;                      // in products, of each number that a dot product has to fetch

// Stores the first lanes. AVX2's masked store takes dozens of cycles on AMD's processors, so it goes by halves.
__attribute__((always_inline)) inline void store_lanes(Vector vector, float* out, int64_t lanes) {
  if (lanes == kLanes || kLanes > 8) return vector.store(out, lanes);
  float all[kLanes];
  vector.store(all);
  if (lanes & 4) memcpy(out, all, 16);
  if (lanes & 2) memcpy(out + (lanes & 4), all + (lanes & 4), 8);
  if (lanes & 1) out[lanes - 1] = all[lanes - 1];
}

struct Tile {
  const float *a, *b, *start;
  float* out;
  const int64_t *a_rows, *start_rows, *out_rows, *a_depth;  // offsets
  int64_t b_row, depth, width;
};

template <int Rows, int Vectors>
void multiply_tile(const Tile& tile) {
  Vector sums[Rows][Vectors];
  const float* a[Rows];
  const auto each_sum = [&](auto body) __attribute__((always_inline)) {
    _Pragma("GCC unroll 8") for (int r = 0; r < Rows; ++r) {
      _Pragma("GCC unroll 4") for (int v = 0; v < Vectors; ++v) body(r, v);
    }
  };
  each_sum([&](int r, int v) {
    sums[r][v] = Vector(0.f), a[r] = tile.a + tile.a_rows[r];
    __builtin_prefetch(tile.out + tile.out_rows[r] + v * kLanes, 1);
  });
  const float* b = tile.b;
  const int64_t b_row = tile.b_row;
  for (const int64_t *k = tile.a_depth, *end = k + tile.depth; k < end; ++k, b += b_row) {
    each_sum([&](int r, int v) {
      sums[r][v] = at::vec::fmadd(Vector(a[r][*k]), Vector::loadu(b + v * kLanes), sums[r][v]);
    });
  }
  const auto finish = [&](int64_t last_lanes) __attribute__((always_inline)) {
    const auto lanes = [&](int v) { return v + 1 < Vectors ? kLanes : last_lanes; };
    const Tile own = tile;  // which no store can change, so it is not read again after each
    if (own.start) {
      each_sum([&](int r, int v) { sums[r][v] += Vector::loadu(own.start + own.start_rows[r] + v * kLanes, lanes(v)); });
    }
    each_sum([&](int r, int v) { store_lanes(sums[r][v], own.out + own.out_rows[r] + v * kLanes, lanes(v)); });
  };
  tile.width == Vectors * kLanes ? finish(kLanes) : finish(tile.width - (Vectors - 1) * kLanes);
}

template <size_t... Index>
constexpr auto tile_kernels(std::index_sequence<Index...>) {
  return std::array{
      &multiply_tile<std::min<int64_t>(Index / kVectors + 1, most_rows(Index % kVectors + 1)), Index % kVectors + 1>...};
}
constexpr auto kTileKernels = tile_kernels(std::make_index_sequence<kMostRows * kVectors>());

// Copies `depth` rows of `width` columns to a panel whose rows are `pitch` apart, with zeros to fill the last vector.
__attribute__((flatten)) void pack_panel(const float* b, const int64_t* rows, int64_t column, bool transposed,
                                         int64_t depth, int64_t width, float* panel, int64_t pitch) {
  for (int64_t j = 0; j < width; j += kLanes, b += kLanes * column) {
    const int64_t count = std::min(kLanes, width - j);
    int64_t k = 0;
    for (; column == 1 && k < depth; ++k) Vector::loadu(b + rows[k], count).store(panel + k * pitch + j);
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

struct Product {
  const at::Tensor &a, &b, &start, &out;
  bool has_start;
  int64_t depth;
  Axes a_rows, start_rows, out_rows, a_depth, b_depth;

  // One group's rows from `top` to `bottom`, in the `width` columns from `left` on.
  void multiply(int64_t group, int64_t top, int64_t bottom, int64_t left, int64_t width) const {
    thread_local std::vector<Vector> panel(kDepth * kVectors);  // too large for some threads' stacks
    int64_t a_table[kTableRows], start_table[kTableRows], out_table[kTableRows], depth_table[kDepth];
    const int64_t vectors = at::divup(width, kLanes), column = b.strides().back();
    const float* right = b.const_data_ptr<float>() + group * b.stride(0) + left * column;
    const float* first = has_start ? start.const_data_ptr<float>() + group * start.stride(0) + left : nullptr;
    // Where the next row of a lies in the same cache line, that line must still be there.
    const int64_t stretch = at::divup(depth, at::divup(depth, a_rows.last_stride() == 1 ? kShortDepth : kDepth));
    Tile tile{a.const_data_ptr<float>() + group * a.stride(0)};
    tile.out = out.mutable_data_ptr<float>() + group * out.stride(0) + left;
    tile.a_depth = depth_table, tile.width = width;
    for (int64_t k = 0; k < depth; k += tile.depth) {
      tile.depth = std::min(at::divup(stretch, kLanes) * kLanes, depth - k);
      tile.b_row = b_depth.last_stride(), tile.b = right + k * tile.b_row, tile.start = k ? tile.out : first;
      // Rows that lie far apart compete for the same cache sets, which matters once they are read again.
      const bool is_scattered = tile.b_row > 4 * kVectors * kLanes && bottom - top > 3 * kMostRows;
      if (column != 1 || width % kLanes || !b_depth.is_even() || is_scattered) {
        float* packed = reinterpret_cast<float*>(panel.data());
        b_depth.offsets(k, tile.depth, depth_table);
        const bool transposed = b_depth.is_even() && tile.b_row == 1;
        tile.b = packed, tile.b_row = vectors * kLanes;
        pack_panel(right, depth_table, column, transposed, tile.depth, width, packed, tile.b_row);
      }
      a_depth.offsets(k, tile.depth, depth_table);
      for (int64_t row = top; row < bottom; row += kTableRows) {
        const int64_t rows = std::min(kTableRows, bottom - row);
        a_rows.offsets(row, rows, a_table);
        out_rows.offsets(row, rows, out_table);
        if (!k && first) start_rows.offsets(row, rows, start_table);
        for (int64_t i = 0, tiles = at::divup(rows, most_rows(vectors)); tiles > 0; --tiles) {
          const int64_t height = at::divup(rows - i, tiles);
          tile.a_rows = a_table + i, tile.out_rows = out_table + i, tile.start_rows = (k ? out_table : start_table) + i;
          kTileKernels[(height - 1) * kVectors + vectors - 1](tile);
          i += height;
        }
      }
    }
  }

  bool has_contiguous_depth() const {
    return a_depth.is_even() && a_depth.last_stride() == 1 && b_depth.is_even() && b_depth.last_stride() == 1;
  }

  // The same for a contiguous depth, reading b where it lies.
  void multiply_by_dots(int64_t group, int64_t top, int64_t bottom, int64_t left, int64_t width) const {
    const int64_t column = b.strides().back();
    const float* rows = a.const_data_ptr<float>() + group * a.stride(0);
    const float* columns = b.const_data_ptr<float>() + group * b.stride(0);
    const float* first = start.const_data_ptr<float>() + group * start.stride(0);
    float* result = out.mutable_data_ptr<float>() + group * out.stride(0);
    for (int64_t j = left; j < left + width; j += kLanes) {
      const int64_t count = std::min(kLanes, left + width - j);
      for (int64_t row = top; row < bottom; ++row) {
        Vector sums = dot_products(rows + a_rows.offset(row), columns + j * column, column, count, depth);
        if (has_start) sums += Vector::loadu(first + start_rows.offset(row) + j, count);
        sums.store(result + out_rows.offset(row) + j, count);
      }
    }
  }
};

// a is (groups, rows..., depth...), b is (groups, depth..., columns), and start and out are (groups, rows..., columns).
void gemm_cpu(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& given_start, int64_t flipped,
              const at::Tensor& out) {
  const at::Tensor& start = given_start ? *given_start : out;
  for (const at::Tensor* tensor : {&a, &b, &out, &start}) check_type("gemm: a matrix", *tensor, at::kFloat, at::kCPU);
  check_writable("gemm: out", out);
  const int64_t row_axes = out.dim() - 2, depth_axes = b.dim() - 2;
  TORCH_CHECK(row_axes > 0 && depth_axes > 0 && a.dim() == 1 + row_axes + depth_axes &&
                  a.sizes().slice(0, 1 + row_axes) == out.sizes().slice(0, 1 + row_axes) && b.size(0) == a.size(0) &&
                  a.sizes().slice(1 + row_axes) == b.sizes().slice(1, depth_axes) && b.size(-1) == out.size(-1) &&
                  start.sizes() == out.sizes() && a.numel() > 0 && b.numel() > 0,
              "gemm: the shapes ", a.sizes(), ", ", b.sizes(), " and ", out.sizes(), " do not fit");
  TORCH_CHECK(flipped >= 0 && flipped <= depth_axes, "gemm: cannot flip ", flipped, " of ", depth_axes, " axes");
  const int64_t groups = out.size(0), columns = out.size(-1);
  const int64_t rows = out.numel() / groups / columns, depth = b.numel() / groups / columns;
  TORCH_CHECK(columns == 1 || (out.stride(-1) == 1 && start.stride(-1) == 1),
              "gemm: the rows of start and out must be contiguous");
  const Product product{a, b, start, out, given_start.has_value(), depth, {a, 1, row_axes}, {start, 1, row_axes},
                        {out, 1, row_axes}, {a, 1 + row_axes, depth_axes, flipped}, {b, 1, depth_axes}};

  const bool by_dots = rows <= kFewRows && depth >= kLanes && product.has_contiguous_depth();
  const int64_t vectors = at::divup(columns, kLanes);
  const double products = double(a.numel()) * vectors * kLanes * (by_dots ? kDotCost : 1);
  const int64_t threads = std::clamp<double>(products / kProductsPerThread, 1, at::get_num_threads());
  const int64_t panels = by_dots ? std::min(vectors, threads) : at::divup(vectors, kVectors);
  // A thread that keeps to its rows finds them in its own cache, but has to pack every panel.
  const bool has_many_rows = rows >= kTableRows * threads;
  const int64_t parts = std::min(rows, threads / std::gcd(threads, has_many_rows ? groups : groups * panels));
  const auto multiply = [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t panel = task % panels, part = task / panels % parts;
      const int64_t left = panel * vectors / panels * kLanes, right = (panel + 1) * vectors / panels * kLanes;
      const auto method = by_dots ? &Product::multiply_by_dots : &Product::multiply;
      (product.*method)(task / panels / parts, part * rows / parts, (part + 1) * rows / parts, left,
                        std::min(right, columns) - left);
    }
  };
  const int64_t tasks = groups * parts * panels;
  threads == 1 ? multiply(0, tasks) : at::parallel_for(0, tasks, at::divup(tasks, threads), multiply);
}

}  // namespace

TORCH_LIBRARY_IMPL(torchdag, CPU, library) { library.impl("gemm", TORCH_FN(gemm_cpu)); }

}  // namespace torchdag
