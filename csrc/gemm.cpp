// A float32 matrix product for the sizes at which a BLAS library spends its time on set-up and on waking threads.
#include <ATen/Parallel.h>
#include <ATen/cpu/vec/vec.h>
#include <torch/library.h>

#include <array>
#include <utility>

#include "checks.h"

namespace torchdag {
namespace {

using Vector = at::vec::Vectorized<float>;
constexpr int64_t kLanes = Vector::size();
// A tile of sums fills the registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
constexpr int64_t kRows = 6, kVectors = kLanes == 16 ? 4 : 2, kWidth = kVectors * kLanes;
constexpr int64_t kDepth = 256;                // rows of a panel of b that stay in cache together
constexpr int64_t kBlockRows = 32 * kRows;     // rows of a that share the cost of packing one panel
constexpr int64_t kProductsPerThread = 1 << 20;  // fewer are over before their result has moved between caches

template <typename T>
struct Matrix {
  T* data;
  int64_t row, column;  // strides
  Matrix from(int64_t i, int64_t j) const { return {data ? data + i * row + j * column : data, row, column}; }
};

struct Tile {
  Matrix<const float> a, b, start;
  Matrix<float> out;
  int64_t depth, width;
};

template <int Rows, int Vectors>
void multiply_tile(const Tile& tile) {
  Vector sums[Rows][Vectors];
  const auto lanes = [&](int v) { return v + 1 < Vectors ? kLanes : tile.width - v * kLanes; };
  const auto each_sum = [&](auto body) __attribute__((always_inline)) {
    _Pragma("GCC unroll 8") for (int r = 0; r < Rows; ++r) {
      _Pragma("GCC unroll 4") for (int v = 0; v < Vectors; ++v) body(r, v);
    }
  };
  each_sum([&](int r, int v) { sums[r][v] = Vector(0.f); });
  const float *a = tile.a.data, *b = tile.b.data;
  const int64_t a_row = tile.a.row, a_column = tile.a.column, b_row = tile.b.row;
  for (int64_t k = tile.depth; k > 0; --k, a += a_column, b += b_row) {
    each_sum([&](int r, int v) {
      sums[r][v] = at::vec::fmadd(Vector(a[r * a_row]), Vector::loadu(b + v * kLanes), sums[r][v]);
    });
  }
  if (tile.start.data) {
    each_sum([&](int r, int v) { sums[r][v] += Vector::loadu(tile.start.from(r, v * kLanes).data, lanes(v)); });
  }
  each_sum([&](int r, int v) { sums[r][v].store(tile.out.from(r, v * kLanes).data, lanes(v)); });
}

template <size_t... Index>
constexpr auto tile_kernels(std::index_sequence<Index...>) {
  return std::array{&multiply_tile<Index / kVectors + 1, Index % kVectors + 1>...};
}
constexpr auto kTileKernels = tile_kernels(std::make_index_sequence<kRows * kVectors>());

// Copies `depth` rows of `width` columns to a panel whose rows are kWidth apart, with zeros to fill the last vector.
__attribute__((flatten)) void pack_panel(Matrix<const float> b, int64_t depth, int64_t width, float* panel) {
  for (int64_t j = 0; j < width; j += kLanes) {
    const int64_t count = std::min(kLanes, width - j);
    int64_t k = 0;
    for (; b.column == 1 && k < depth; ++k) Vector::loadu(b.from(k, j).data, count).store(panel + k * kWidth + j);
    for (; b.row == 1 && k + kLanes <= depth; k += kLanes) {
      std::array<Vector, kLanes> square, mixed;
      for (int64_t i = 0; i < kLanes; ++i) square[i] = i < count ? Vector::loadu(b.from(k, j + i).data) : Vector(0.f);
      // Shuffling perfectly log2(kLanes) times transposes the square.
      _Pragma("GCC unroll 4") for (int64_t round = 1; round < kLanes; round *= 2) {
        _Pragma("GCC unroll 8") for (int64_t i = 0; i < kLanes / 2; ++i) {
          std::tie(mixed[2 * i], mixed[2 * i + 1]) = at::vec::interleave2(square[i], square[i + kLanes / 2]);
        }
        square = mixed;
      }
      for (int64_t i = 0; i < kLanes; ++i) square[i].store(panel + (k + i) * kWidth + j);
    }
    for (; k < depth; ++k) {
      for (int64_t i = 0; i < kLanes; ++i) panel[k * kWidth + j + i] = i < count ? *b.from(k, j + i).data : 0.f;
    }
  }
}

Matrix<const float> matrix(const at::Tensor& tensor) {
  return {tensor.const_data_ptr<float>(), tensor.stride(0), tensor.size(1) == 1 ? 1 : tensor.stride(1)};
}

void gemm_cpu(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& start, const at::Tensor& out) {
  for (const at::Tensor* tensor : {&a, &b, &out, start ? &*start : &out}) {
    check_type("gemm: a matrix", *tensor, at::kFloat, at::kCPU);
    TORCH_CHECK(tensor->dim() == 2, "gemm: a matrix has ", tensor->dim(), " axes");
  }
  const int64_t rows = out.size(0), columns = out.size(1), depth = a.size(1);
  TORCH_CHECK(a.size(0) == rows && b.size(0) == depth && b.size(1) == columns && depth > 0 &&
                  (!start || start->sizes() == out.sizes()),
              "gemm: the shapes ", a.sizes(), ", ", b.sizes(), " and ", out.sizes(), " do not fit");
  const Matrix<const float> left = matrix(a), right = matrix(b), sums = matrix(out);
  const Matrix<const float> first = start ? matrix(*start) : Matrix<const float>{nullptr, 0, 1};
  TORCH_CHECK(sums.column == 1 && first.column == 1, "gemm: the rows of start and out must be contiguous");
  const Matrix<float> target{out.mutable_data_ptr<float>(), sums.row, 1};

  const int64_t blocks = at::divup(rows, kBlockRows), panels = at::divup(columns, kWidth);
  const int64_t block_rows = at::divup(rows, std::max<int64_t>(blocks, 1));
  const int64_t grain = at::divup(kProductsPerThread, std::max<int64_t>(block_rows * depth * kWidth, 1));
  const auto multiply = [&](int64_t begin, int64_t end) {
    alignas(64) float packed[kDepth * kWidth];
    for (int64_t task = begin; task < end; ++task) {
      const int64_t top = task / panels * block_rows, bottom = std::min(rows, top + block_rows);
      const int64_t j = task % panels * kWidth, width = std::min(kWidth, columns - j);
      for (int64_t k = 0; k < depth; k += kDepth) {
        Tile tile{left, right.from(k, j), first, target, std::min(kDepth, depth - k), width};
        // Rows that lie far apart compete for the same cache sets, which matters once they are read again.
        if (right.column != 1 || width % kLanes || (right.row > 4 * kWidth && bottom - top > 3 * kRows)) {
          pack_panel(tile.b, tile.depth, width, packed);
          tile.b = {packed, kWidth, 1};
        }
        for (int64_t i = top, tiles = at::divup(bottom - top, kRows); tiles > 0; --tiles) {
          const int64_t height = at::divup(bottom - i, tiles);
          tile.a = left.from(i, k), tile.start = (k ? sums : first).from(i, j), tile.out = target.from(i, j);
          kTileKernels[(height - 1) * kVectors + (width - 1) / kLanes](tile);
          i += height;
        }
      }
    }
  };
  if (blocks * panels < 2 * grain) return multiply(0, blocks * panels);
  at::parallel_for(0, blocks * panels, grain, multiply);
}

}  // namespace

TORCH_LIBRARY_IMPL(torchdag, CPU, library) { library.impl("gemm", TORCH_FN(gemm_cpu)); }

}  // namespace torchdag
