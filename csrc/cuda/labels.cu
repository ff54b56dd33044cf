// Labels to range-checked indices on CUDA. A kernel cannot raise, so the first bad label is put on record.
#include "common.cuh"

namespace torchdag::cuda {
namespace {

__device__ __forceinline__ int64_t bits_of(int64_t value) { return value; }
__device__ __forceinline__ int64_t bits_of(double value) { return __double_as_longlong(value); }

__device__ __forceinline__ void put_on_record(const LabelCheck& check, int64_t bits) {
  if (atomicCAS(reinterpret_cast<unsigned long long*>(check.record), 0ULL, 1ULL) != 0) return;
  check.record[1] = check.site;
  check.record[2] = check.count;
  check.record[3] = bits;
  __threadfence_system();  // The host may read the record as soon as it sees the notice.
  *check.notice = 1;
}

template <typename Label>
__global__ void __launch_bounds__(kThreads) label_kernel(const LabelCheck check) {
  using Wide = std::conditional_t<std::is_integral_v<Label>, int64_t, double>;
  for (int64_t position = grid_thread(); position < check.size; position += grid_size()) {
    const Wide value = static_cast<const Label*>(check.labels)[position];
    if (check.ignores && value == Wide(check.ignore_label)) {
      check.out[position] = check.ignored_as;
    } else if (value >= Wide(check.least) && value < Wide(check.count) && Wide(int64_t(value)) == value) {
      check.out[position] = int64_t(value);  // NaN fails the comparisons, so the casts see only numbers that fit.
    } else {
      check.out[position] = 0;  // The kernels that follow must stay inside their tensors.
      put_on_record(check, bits_of(value));
    }
  }
}

}  // namespace

template <typename Label>
cudaError_t launch_label_check(const LabelCheck& check, cudaStream_t stream) {
  return launch(label_kernel<Label>, blocks_for(check.size), check, stream);
}

template cudaError_t launch_label_check<int64_t>(const LabelCheck&, cudaStream_t);
template cudaError_t launch_label_check<int32_t>(const LabelCheck&, cudaStream_t);
template cudaError_t launch_label_check<uint8_t>(const LabelCheck&, cudaStream_t);
template cudaError_t launch_label_check<float>(const LabelCheck&, cudaStream_t);
template cudaError_t launch_label_check<double>(const LabelCheck&, cudaStream_t);

}  // namespace torchdag::cuda
