// What NVRTC declares for every source. It has no standard library.
#pragma once

#include "cuda_runtime_api.h"

#define __CUDACC_RTC__

#define UNARY(name)                                               \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
UNARY(erf) UNARY(exp) UNARY(expm1) UNARY(fabs) UNARY(log) UNARY(log1p) UNARY(sqrt) UNARY(tanh)
#undef UNARY

inline float copysign(float x, float sign) { return __builtin_copysignf(x, sign); }
inline double copysign(double x, double sign) { return __builtin_copysign(x, sign); }
extern "C" void* memcpy(void* to, const void* from, unsigned long bytes);
