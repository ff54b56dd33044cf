// CUDA's keywords, built-in variables and launches. Generated kernels include this too, so it includes nothing.
#pragma once

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline thread_local dim3 gridDim, blockDim, blockIdx, threadIdx;

// One thread runs at a time.
inline unsigned long long atomicCAS(unsigned long long* address, unsigned long long expected,
                                    unsigned long long value) {
  return __sync_val_compare_and_swap(address, expected, value);
}
inline void __threadfence_system() {}
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorStreamCaptureInvalidated = 901,
};
using cudaStream_t = struct CUstream_st*;

// These are in device/device.cpp. They are weak because torch's build loads a library to test it, without the emulator.
extern "C" {
[[gnu::weak]] int aoti_torch_get_current_cuda_stream(int device, void** stream);
[[gnu::weak]] bool emulator_is_pinned(const void* address);
[[gnu::weak]] bool emulator_enqueue(void* stream, void (*run)(const void*), const void* launch, unsigned long bytes);
}

inline cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned) {
  *on_device = on_host;
  return emulator_is_pinned(on_host) ? cudaSuccess : cudaErrorInvalidValue;
}

template <typename Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments), dim3 grid, dim3 block, void** arguments,
                             unsigned long shared_bytes, cudaStream_t stream) {
  if (sizeof(Arguments) > 4096 || shared_bytes > 0) return cudaErrorInvalidValue;
  if (grid.y * grid.z * block.y * block.z != 1) return cudaErrorInvalidConfiguration;
  if (grid.x == 0 || grid.x >= 1u << 31 || block.x == 0 || block.x > 1024) return cudaErrorInvalidConfiguration;
  const struct Launch {
    void (*kernel)(Arguments);
    dim3 grid, block;
    Arguments arguments;
  } launch{kernel, grid, block, *static_cast<Arguments*>(arguments[0])};

  const auto run = [](const void* bytes) {
    const Launch& launch = *static_cast<const Launch*>(bytes);
    gridDim = launch.grid, blockDim = launch.block, blockIdx = threadIdx = dim3(0, 0, 0);
    // Backwards, since a kernel that depends on its threads' order is most likely to be right going forwards.
    for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;) {
      for (threadIdx.x = blockDim.x; threadIdx.x-- > 0;) launch.kernel(launch.arguments);
    }
  };
  return emulator_enqueue(stream, run, &launch, sizeof(launch)) ? cudaSuccess : cudaErrorStreamCaptureInvalidated;
}
