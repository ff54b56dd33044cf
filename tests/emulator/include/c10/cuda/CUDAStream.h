#pragma once

#include <cuda_runtime_api.h>

namespace c10::cuda {

inline cudaStream_t getCurrentCUDAStream() {
  void* stream;
  aoti_torch_get_current_cuda_stream(0, &stream);
  return static_cast<cudaStream_t>(stream);
}

}  // namespace c10::cuda
