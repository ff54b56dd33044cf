// A tile of a matrix product, whose sums stay in registers from the first multiplication to the activation.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/cpu/vec/vec.h>

#include <optional>

#include "axes.h"
#include "../common/bound.h"

namespace torchdag {

using Vector = at::vec::Vectorized<float>;
using OptionalTensor = std::optional<at::Tensor>;
constexpr int64_t kLanes = Vector::size();
// A tile fills 24 of the 32 registers of AVX-512 or NEON, and 12 of AVX2's 16.
// torchdag/kernels/panels.py has the panels' widths too.
constexpr int64_t kVectors = kLanes == 8 ? 2 : 4, kPanel = kVectors * kLanes;

// Of a tensor that has been checked. torch's typed accessor checks again, which a small product would notice.
inline float* floats(const at::Tensor& tensor) { return static_cast<float*>(const_cast<void*>(tensor.const_data_ptr())); }

// Stores the first lanes. AVX2's masked store takes dozens of cycles on AMD's processors, so it goes by halves.
C10_ALWAYS_INLINE void store_lanes(Vector vector, float* out, int64_t lanes) {
  if (lanes == kLanes || kLanes != 8) return vector.store(out, lanes);
  float all[kLanes];
  vector.store(all);
  if (lanes & 4) memcpy(out, all, 16);
  if (lanes & 2) memcpy(out + (lanes & 4), all + (lanes & 4), 8);
  if (lanes & 1) out[lanes - 1] = all[lanes - 1];
}

// Unrolled, so that an array of sums can lie in registers.
template <int Rows, int Vectors, typename Body>
C10_ALWAYS_INLINE void each_sum(const Body& body) {
  _Pragma("GCC unroll 8") for (int v = 0; v < Vectors; ++v) {
    _Pragma("GCC unroll 8") for (int r = 0; r < Rows; ++r) body(r, v);
  }
}

// out = clamp(leaky(sums * scale + shift + start)). The first three have a number for each column; any may be null.
struct Epilogue {
  const float *scale, *shift, *slope, *start;
  float* out;
  float low = -INFINITY, high = INFINITY;

  Epilogue from_column(int64_t column) const {
    const auto moved = [&](const float* numbers) { return numbers ? numbers + column : nullptr; };
    return {moved(scale), moved(shift), moved(slope), moved(start), out + column, low, high};
  }

  template <int Vectors = 1, int Rows, int Room>
  C10_ALWAYS_INLINE void finish(Vector (&sums)[Rows][Room], const int64_t* start_rows, const int64_t* out_rows,
                                int64_t last_lanes) const {
    const auto lanes = [&](int v) { return v + 1 < Vectors ? kLanes : last_lanes; };
    const auto load = [&](const float* row, int v) { return Vector::loadu(row + v * kLanes, lanes(v)); };
    const auto each = [](const auto& body) { each_sum<Rows, Vectors>(body); };
    if (scale) {
      each([&](int r, int v) {
        sums[r][v] = at::vec::fmadd(sums[r][v], load(scale, v), shift ? load(shift, v) : Vector(0.f));
      });
    } else if (shift) {
      each([&](int r, int v) { sums[r][v] += load(shift, v); });
    }
    if (start) each([&](int r, int v) { sums[r][v] += load(start + start_rows[r], v); });
    if (slope) {
      each([&](int r, int v) {
        sums[r][v] = Vector::blendv(sums[r][v] * load(slope, v), sums[r][v], sums[r][v] > Vector(0.f));
      });
    }
    if (low > -INFINITY) each([&](int r, int v) { sums[r][v] = at::vec::clamp_min(sums[r][v], Vector(low)); });
    if (high < INFINITY) each([&](int r, int v) { sums[r][v] = at::vec::clamp_max(sums[r][v], Vector(high)); });
    float* rows[Rows];  // read before any store, which could change them for all that the compiler knows
    each_sum<Rows, 1>([&](int r, int) { rows[r] = out + out_rows[r]; });
    each([&](int r, int v) { store_lanes(sums[r][v], rows[r] + v * kLanes, lanes(v)); });
  }
};

// Some rows of a, times a panel of b that is at most kPanel wide and can be read in whole vectors.
struct Tiles {
  const float *a, *b;
  const int64_t *a_rows, *start_rows, *out_rows, *a_depth;  // offsets
  int64_t b_row, depth, width;
  Epilogue epilogue;
  const char* ahead;  // weights that will be needed soon, and are fetched meanwhile
  int64_t ahead_step;
  bool fetches_out;  // since it may not be in the cache

  // With `depthwise`, each column has its own a, and these lie side by side.
  void multiply(int64_t rows, bool depthwise);
};

constexpr size_t kGemmArguments = 11;

// The arguments of the op gemm, checked. torchdag/kernels/twins/products.py says what they mean.
struct GemmCall {
  at::Tensor a, b;
  OptionalTensor start;
  int64_t flipped;
  at::Tensor out;
  OptionalTensor scale, shift, slope;
  float low, high;
  bool depthwise;

  explicit GemmCall(Arguments arguments);
  Epilogue epilogue(int64_t group) const;
  void run() const;
};

}  // namespace torchdag
