// The solver update on CUDA: many parameters per launch, each block taking one stretch of one of them.
#include "common.cuh"

namespace torchdag::cuda {
namespace {

constexpr int kParametersPerLaunch = 48;
constexpr int kElementsPerThread = 4;
constexpr int kElementsPerBlock = kThreads * kElementsPerThread;

struct Batch {
  Parameter parameters[kParametersPerLaunch];
  unsigned first_blocks[kParametersPerLaunch + 1];
  int count;
  Corrections* corrections;  // For AdamW: one for each parameter.
  SharedSettings shared;
};
static_assert(kParametersPerLaunch <= kThreads);

__device__ __forceinline__ bool has_failed(const Batch& batch) { return batch.shared.failed && *batch.shared.failed; }

// AdamW's counts change in a launch of their own, since all of a parameter's blocks read them.
__global__ void __launch_bounds__(kThreads) count_kernel(const Batch batch) {
  if (int(threadIdx.x) >= batch.count || has_failed(batch)) return;
  batch.corrections[threadIdx.x] = count_step(*batch.parameters[threadIdx.x].steps, batch.shared);
}

template <typename Rule, typename T>
__global__ void __launch_bounds__(kThreads) update_kernel(const Batch batch) {
  using Math = MathType<T>;
  int owner = 0;
  while (blockIdx.x >= batch.first_blocks[owner + 1]) ++owner;
  Parameter parameter = batch.parameters[owner];
  const int64_t first = int64_t{blockIdx.x - batch.first_blocks[owner]} * kElementsPerBlock + threadIdx.x;
  T* data = static_cast<T*>(parameter.data);
  constexpr bool kHasMaster = !std::is_same_v<T, Math>;
  Math* master = static_cast<Math*>(parameter.master);
  Math* diff = static_cast<Math*>(parameter.diff);
  const auto past = [&](int slot) { return static_cast<Math*>(parameter.history[slot]); };

  if (has_failed(batch)) {
    for (int item = 0; item < kElementsPerThread; ++item) {
      if (first + item * kThreads < parameter.size) diff[first + item * kThreads] = 0;
    }
    return;
  }
  parameter.rate *= *batch.shared.rate;
  if constexpr (std::is_same_v<Rule, AdamW>) correct(parameter, batch.corrections[owner]);
  const Settings<Math, Math> settings(parameter, batch.shared);

  // Every load comes before any store, so that they are all in flight together.
  Math values[kElementsPerThread], diffs[kElementsPerThread];
  Math history[kElementsPerThread][Rule::kSlots];
#pragma unroll
  for (int item = 0; item < kElementsPerThread; ++item) {
    const int64_t index = first + item * kThreads;
    if (index >= parameter.size) continue;
    values[item] = widen(data[index]);
    if constexpr (kHasMaster) {  // it counts while it rounds to the data, which may have been changed since
      const Math unrounded = master[index];
      if (widen(round_to<T>(unrounded)) == values[item]) values[item] = unrounded;
    }
    diffs[item] = diff[index];
    for (int slot = 0; slot < Rule::kSlots; ++slot) history[item][slot] = past(slot)[index];
  }
#pragma unroll
  for (int item = 0; item < kElementsPerThread; ++item) {
    const int64_t index = first + item * kThreads;
    if (index >= parameter.size) continue;
    const Math value = updated<Rule>(values[item], diffs[item], history[item], settings);
    data[index] = round_to<T>(value);
    if constexpr (kHasMaster) master[index] = value;
    diff[index] = 0;
    for (int slot = 0; slot < Rule::kSlots; ++slot) past(slot)[index] = history[item][slot];
  }
}

template <typename Rule, typename T>
cudaError_t update_all(const Parameter* parameters, int64_t count, const SharedSettings& shared,
                       Corrections* corrections, cudaStream_t stream) {
  for (int64_t first = 0; first < count; first += kParametersPerLaunch) {
    Batch batch{};
    batch.count = std::min<int64_t>(count - first, kParametersPerLaunch);
    batch.shared = shared;
    for (int index = 0; index < batch.count; ++index) {
      batch.parameters[index] = parameters[first + index];
      const int64_t blocks = (batch.parameters[index].size + kElementsPerBlock - 1) / kElementsPerBlock;
      batch.first_blocks[index + 1] = batch.first_blocks[index] + blocks;
    }
    if (corrections) {
      batch.corrections = corrections + first;
      if (const cudaError_t error = launch(count_kernel, 1, batch, stream)) return error;
    }
    if (const unsigned blocks = batch.first_blocks[batch.count]) {
      if (const cudaError_t error = launch(update_kernel<Rule, T>, blocks, batch, stream)) return error;
    }
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t launch_update(Dtype dtype, std::string_view rule, const Parameter* parameters, int64_t parameter_count,
                          const SharedSettings& shared, Corrections* corrections, cudaStream_t stream) {
  cudaError_t error = cudaErrorInvalidValue;
  with_rule(rule, [&](auto found) {
    using Rule = decltype(found);
    error = with_type(dtype, [&](auto type) {
      return update_all<Rule, decltype(type)>(parameters, parameter_count, shared, corrections, stream);
    });
  });
  return error;
}

}  // namespace torchdag::cuda
