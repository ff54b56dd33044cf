// Counter-based random draws on CUDA. The key is read on the device, so a captured graph draws afresh when it changes.
#include "../common/uniform_hash.h"
#include "common.cuh"

namespace torchdag::cuda {
namespace {

constexpr int kDrawsPerThread = 4;  // Shares out the cost of hashing the key.

__global__ void uniform_kernel(const int64_t* key, int64_t random_stream, float* draws, int64_t size) {
  const uint64_t seed = stream_seed(*key, random_stream);
  for (int64_t index = grid_thread(); index < size; index += grid_size()) {
    draws[index] = draw(block_seed(seed, index), uint32_t(index));
  }
}

}  // namespace

cudaError_t launch_uniform(const int64_t* key, int64_t random_stream, float* draws, int64_t size, cudaStream_t stream) {
  uniform_kernel<<<blocks_for(size / kDrawsPerThread), kThreads, 0, stream>>>(key, random_stream, draws, size);
  return cudaGetLastError();
}

}  // namespace torchdag::cuda
