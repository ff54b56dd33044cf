#pragma once

#include <c10/util/Half.h>

struct __half {
  c10::Half value;
};
inline float __half2float(__half number) { return number.value; }
inline __half __float2half_rn(float number) { return {number}; }
