// The instructions of a fused element-wise program, on one element. torchdag/kernels/formulas.py has the same list.
// The CPU's interpreter includes this file, and each generated CUDA kernel starts with its text.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "portable.h"

#define TORCHDAG_FORMULAS(X)                  \
  X(copy, a)                                  \
  X(add, a + b)                               \
  X(sub, a - b)                               \
  X(mul, a* b)                                \
  X(div, a / b)                               \
  X(mul_add, a* b + c)                        \
  X(maximum, a != a ? a : a > b ? a : b)      \
  X(minimum, a != a ? a : a < b ? a : b)      \
  X(eq, T(a == b))                            \
  X(ne, T(a != b))                            \
  X(gt, T(a > b))                             \
  X(ge, T(a >= b))                            \
  X(where, a != 0 ? b : c)                    \
  X(relu, a < 0 ? T(0) : a)                   \
  X(abs, std::fabs(a))                        \
  X(sqrt, std::sqrt(a))                       \
  X(rsqrt, 1 / std::sqrt(a))                  \
  X(exp, exponential(a))                      \
  X(expm1, exponential_less_one(a))           \
  X(log1p, log_of_one_plus(a))                \
  X(erf, error_function(a))                   \
  X(sigmoid, 1 / (1 + exponential(-a)))       \
  X(tanh, hyperbolic_tangent(a))              \
  X(sigmoid_backward, a*(1 - b) * b)          \
  X(tanh_backward, a*(1 - b * b))             \
  X(threshold_backward, b <= c ? T(0) : a)

namespace torchdag {

// Each instruction is five numbers: its formula, and the slots of its result and of a, b and c. The result of kSum is
// not a slot but one of the sums, to which a is added.
constexpr int kInstructionSize = 5;
#define TORCHDAG_NAME(name, value) k_##name,
enum Formula { TORCHDAG_FORMULAS(TORCHDAG_NAME) kSum };
#undef TORCHDAG_NAME

// The C library's functions are not vectorised, so float32 has its own, good to 3 units in the last place.
// exp(x) = 2^power * (1 + rest), where |log(1 + rest)| <= log(2) / 2, so that seven terms of the series are enough.
struct Reduced {
  int32_t power;
  float rest;
};

TORCHDAG_FORMULA Reduced reduce(float x) {
  constexpr float kLog2High = 0.693359375f, kLog2Low = 0.69314718055994531 - 0.693359375;  // power * high is exact
  constexpr float kRounder = 3 << 22;  // adding it leaves the nearest whole number in the low bits
  const float shifted = x * 1.44269504f + kRounder, power = shifted - kRounder;
  const float r = x - power * kLog2High - power * kLog2Low;
  const float tail = 1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)))));
  int32_t bits;
  memcpy(&bits, &shifted, 4);
  return {int16_t(bits), r + r * r * tail};
}

TORCHDAG_FORMULA float power_of_two(int32_t power) {
  const uint32_t bits = uint32_t(power + 127) << 23;
  float result;
  memcpy(&result, &bits, 4);
  return result;
}

TORCHDAG_FORMULA float exponential(float x) {
  x = x < -104.f ? -104.f : x;
  const Reduced e = reduce(x > 89.f ? 89.f : x);
  // In two steps, to reach both infinity and the subnormal numbers.
  return (1 + e.rest) * power_of_two(e.power >> 1) * power_of_two(e.power - (e.power >> 1));
}

// Half of the result comes first, as 2^128 is no float. Near 0 the rest is the result, with all of its digits.
TORCHDAG_FORMULA float exponential_less_one(float x) {
  const float low = x < -20.f ? -20.f : x;
  const Reduced e = reduce(low > 89.f ? 89.f : low);
  const float half = power_of_two(e.power - 1), far = 2 * (half * e.rest + (half - 0.5f));
  return std::copysign(e.power == 0 ? e.rest : far, x);
}

TORCHDAG_FORMULA float hyperbolic_tangent(float x) {
  const float size = std::fabs(x);
  const Reduced e = reduce(size > 10.f ? 20.f : 2 * size);
  const float scale = power_of_two(e.power), less_one = scale * e.rest + (scale - 1);
  return std::copysign(less_one / (less_one + 2), x);
}

// 1 + x = 2^power * m with m near 1, and log(m) = 2 atanh(s) for s = (m - 1) / (m + 1), whose series is short.
TORCHDAG_FORMULA float log_of_one_plus(float x) {
  constexpr int32_t kRootOfHalf = 0x3f3504f3;
  const float sum = 1 + x, size = std::fabs(sum);
  int32_t bits;
  memcpy(&bits, &size, 4);
  const int32_t power = (bits - kRootOfHalf) >> 23;
  bits -= power * (1 << 23);
  float m;
  memcpy(&m, &bits, 4);
  const float s = (m - 1) / (m + 1), t = s * s, lost = (x - (sum - 1)) / sum;  // what rounding took from the sum
  const float tail = s * t * (2.f / 3 + t * (2.f / 5 + t * (2.f / 7 + t * (2.f / 9))));
  const float result = power * 0.69314718f + (2 * s + (tail + lost));
  return sum > 0 ? (sum == INFINITY || x == 0 ? x : result) : (sum == 0 ? -INFINITY : NAN);
}

// Taylor's series below 1, and from there on formula 7.1.26 of Abramowitz and Stegun.
TORCHDAG_FORMULA float error_function(float x) {
  const float size = std::fabs(x), u = -x * x, t = 1 / (1 + 0.3275911f * size);
  const float high = 1.f / 1320 + u * (1.f / 9360 + u * (1.f / 75600 + u * (1.f / 685440 + u * (1.f / 6894720))));
  const float series = 1 + u * (1.f / 3 + u * (1.f / 10 + u * (1.f / 42 + u * (1.f / 216 + u * high))));
  const float rest = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return std::copysign(size < 1 ? 1.12837917f * size * series : 1 - rest * exponential(u), x);
}

TORCHDAG_FORMULA double log_of_one_plus(double x) { return std::log1p(x); }
TORCHDAG_FORMULA double error_function(double x) { return std::erf(x); }
TORCHDAG_FORMULA double exponential(double x) { return std::exp(x); }
TORCHDAG_FORMULA double exponential_less_one(double x) { return std::expm1(x); }
TORCHDAG_FORMULA double hyperbolic_tangent(double x) { return std::tanh(x); }

}  // namespace torchdag
