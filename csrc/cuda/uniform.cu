// Counter-based random draws on CUDA. The key is read on the device, so a captured graph draws afresh when it changes.
#include "../common/uniform_hash.h"
#include "common.cuh"

namespace torchdag::cuda {
namespace {

constexpr int kDrawsPerThread = 4;  // Shares out the cost of hashing the key.

struct Draws {
  const int64_t* key;
  int64_t random_stream;
  float* out;
  int64_t size;
};

__global__ void __launch_bounds__(kThreads) uniform_kernel(const Draws draws) {
  const uint64_t seed = stream_seed(*draws.key, draws.random_stream);
  for (int64_t index = grid_thread(); index < draws.size; index += grid_size()) {
    draws.out[index] = draw(block_seed(seed, index), uint32_t(index));
  }
}

}  // namespace

cudaError_t launch_uniform(const int64_t* key, int64_t random_stream, float* draws, int64_t size, cudaStream_t stream) {
  return launch(uniform_kernel, blocks_for(size / kDrawsPerThread), Draws{key, random_stream, draws, size}, stream);
}

}  // namespace torchdag::cuda
