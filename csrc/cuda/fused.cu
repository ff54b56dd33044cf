// A fused element-wise program on CUDA: one launch, in which each thread interprets it for its elements.
#include "common.cuh"

namespace torchdag::cuda {
namespace {

template <typename T>
__global__ void __launch_bounds__(kThreads) fused_kernel(const FusedProgram program) {
  for (int64_t element = grid_thread(); element < program.size; element += grid_size()) run_element<T>(program, element);
}

}  // namespace

cudaError_t launch_fused(Dtype dtype, const FusedProgram& program, cudaStream_t stream) {
  const auto kernel = dtype == Dtype::kFloat64 ? fused_kernel<double> : fused_kernel<float>;
  kernel<<<blocks_for(program.size), kThreads, 0, stream>>>(program);
  return cudaGetLastError();
}

}  // namespace torchdag::cuda
