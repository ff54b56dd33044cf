// SIMD loads and stores that widen the half types to float32, so that one CPU loop serves every dtype.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <type_traits>

namespace torchdag {

// Two vectors, because that is what one vector of a half type widens to.
template <typename Math>
struct Lanes {
  using Vector = at::vec::Vectorized<Math>;
  static constexpr int64_t kHalf = Vector::size();
  static constexpr int64_t kSize = 2 * kHalf;

  Vector low, high;

  Lanes() = default;
  Lanes(Vector low, Vector high) : low(low), high(high) {}
  explicit Lanes(Math value) : low(value), high(value) {}

  template <typename T>
  static C10_ALWAYS_INLINE Lanes load(const T* source, int64_t count) {
    if constexpr (std::is_same_v<T, Math>) {
      if (count <= kHalf) return {Vector::loadu(source, count), Vector(0)};
      return {Vector::loadu(source), Vector::loadu(source + kHalf, count - kHalf)};
    } else {
      const auto [low, high] = at::vec::convert_to_float<T>(at::vec::Vectorized<T>::loadu(source, count));
      return {low, high};
    }
  }

  template <typename T>
  C10_ALWAYS_INLINE void store(T* target, int64_t count) const {
    if constexpr (std::is_same_v<T, Math>) {
      low.store(target, std::min(count, kHalf));
      if (count > kHalf) high.store(target + kHalf, count - kHalf);
    } else {
      at::vec::convert_from_float<T>(low, high).store(target, count);
    }
  }

  friend Lanes operator+(const Lanes& a, const Lanes& b) { return {a.low + b.low, a.high + b.high}; }
  friend Lanes operator-(const Lanes& a, const Lanes& b) { return {a.low - b.low, a.high - b.high}; }
  friend Lanes operator*(const Lanes& a, const Lanes& b) { return {a.low * b.low, a.high * b.high}; }
  friend Lanes operator/(const Lanes& a, const Lanes& b) { return {a.low / b.low, a.high / b.high}; }
  friend Lanes sqrt(const Lanes& a) { return {a.low.sqrt(), a.high.sqrt()}; }
  friend Lanes sign(const Lanes& a) {
    const Vector zero(0);
    return {a.low.gt(zero) - a.low.lt(zero), a.high.gt(zero) - a.high.lt(zero)};
  }
};

// Calls body(index, count) over [begin, end). For all but the last call the count is a compile-time constant, so
// the partial loads and stores fold away.
template <typename Math, typename Body>
__attribute__((flatten)) void for_each_lanes(int64_t begin, int64_t end, const Body body) {
  constexpr int64_t kSize = Lanes<Math>::kSize;
  for (; begin + kSize <= end; begin += kSize) body(begin, kSize);
  if (begin < end) body(begin, end - begin);
}

}  // namespace torchdag
