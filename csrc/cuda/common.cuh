// Number types and launching, for all CUDA kernels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <type_traits>

#include "launch.h"

namespace torchdag::cuda {

constexpr int kThreads = 256;

template <typename T>
using MathType = std::conditional_t<std::is_same_v<T, double>, double, float>;

// torch builds extensions with the half types' own conversions switched off.
template <typename T>
__device__ __forceinline__ MathType<T> widen(T value) {
  if constexpr (std::is_same_v<T, __half>) return __half2float(value);
  else if constexpr (std::is_same_v<T, __nv_bfloat16>) return __bfloat162float(value);
  else return value;
}

template <typename T>
__device__ __forceinline__ T round_to(MathType<T> value) {
  if constexpr (std::is_same_v<T, __half>) return __float2half_rn(value);
  else if constexpr (std::is_same_v<T, __nv_bfloat16>) return __float2bfloat16_rn(value);
  else return value;
}

template <typename Body>
cudaError_t with_type(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::kFloat32: return body(float{});
    case Dtype::kFloat64: return body(double{});
    case Dtype::kBFloat16: return body(__nv_bfloat16{});
    case Dtype::kFloat16: return body(__half{});
  }
  return cudaErrorInvalidValue;
}

// Every kernel takes one struct, which travels with the launch.
template <typename Arguments>
cudaError_t launch(void (*kernel)(Arguments), unsigned blocks, Arguments arguments, cudaStream_t stream) {
  static_assert(sizeof(Arguments) <= 4096, "a kernel's arguments are limited to 4 KB");
  void* addresses[] = {&arguments};
  return cudaLaunchKernel(kernel, dim3(blocks), dim3(kThreads), addresses, 0, stream);
}

// For kernels that stride over the grid, and so take any number of items.
inline unsigned blocks_for(int64_t items) { return std::clamp<int64_t>((items + kThreads - 1) / kThreads, 1, 1 << 20); }
__device__ __forceinline__ int64_t grid_thread() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ __forceinline__ int64_t grid_size() { return int64_t{gridDim.x} * kThreads; }

}  // namespace torchdag::cuda
