#pragma once

#include <c10/util/BFloat16.h>

struct __nv_bfloat16 {
  c10::BFloat16 value;
};
inline float __bfloat162float(__nv_bfloat16 number) { return number.value; }
inline __nv_bfloat16 __float2bfloat16_rn(float number) { return {number}; }
