// For formulas that the CPU and CUDA kernels share.
#pragma once

#ifdef __CUDACC__
#define TORCHDAG_FORMULA __device__ __forceinline__
#else
#define TORCHDAG_FORMULA inline __attribute__((always_inline))
#endif
