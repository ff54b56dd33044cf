// split_backward on CUDA. Each thread sums 16 bytes of every top in registers.
#include "common.cuh"

namespace torchdag::cuda {
namespace {

constexpr size_t kLoadBytes = 16;

template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth) Pack {
  T values[kWidth];
};

template <typename T>
struct Sum {
  const T* tops[kTopsPerLaunch];
  int top_count;
  const MathType<T>* carry_in;  // Null in the first launch.
  MathType<T>* carry_out;       // Null in the last, which alone writes `out`: that may be one of the tops.
  T* out;
  int64_t size;
};

template <int kWidth, typename T>
__device__ __forceinline__ void sum_pack(const Sum<T>& sum, int64_t index) {
  MathType<T> total[kWidth] = {};
  if (sum.carry_in) {
    for (int lane = 0; lane < kWidth; ++lane) total[lane] = sum.carry_in[index + lane];
  }
#pragma unroll 4  // Keeps several loads in flight.
  for (int top = 0; top < sum.top_count; ++top) {
    const auto pack = *reinterpret_cast<const Pack<T, kWidth>*>(sum.tops[top] + index);
    for (int lane = 0; lane < kWidth; ++lane) total[lane] += widen(pack.values[lane]);
  }
  if (sum.carry_out) {
    for (int lane = 0; lane < kWidth; ++lane) sum.carry_out[index + lane] = total[lane];
  } else {
    Pack<T, kWidth> pack;
    for (int lane = 0; lane < kWidth; ++lane) pack.values[lane] = round_to<T>(total[lane]);
    *reinterpret_cast<Pack<T, kWidth>*>(sum.out + index) = pack;
  }
}

template <int kWidth, typename T>
__global__ void __launch_bounds__(kThreads) sum_kernel(const Sum<T> sum) {
  const int64_t packs = sum.size / kWidth;
  for (int64_t pack = grid_thread(); pack < packs; pack += grid_size()) sum_pack<kWidth>(sum, pack * kWidth);
  const int64_t leftover = packs * kWidth + grid_thread();
  if (leftover < sum.size) sum_pack<1>(sum, leftover);
}

bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % kLoadBytes == 0; }

template <typename T>
cudaError_t sum_tops(const void* const* tops, int64_t top_count, void* carry, T* out, int64_t size, cudaStream_t stream) {
  constexpr int kWidth = kLoadBytes / sizeof(T);
  for (int64_t first = 0; first < top_count; first += kTopsPerLaunch) {
    Sum<T> sum{};
    sum.top_count = std::min(top_count - first, kTopsPerLaunch);
    for (int top = 0; top < sum.top_count; ++top) sum.tops[top] = static_cast<const T*>(tops[first + top]);
    if (first > 0) sum.carry_in = static_cast<MathType<T>*>(carry);
    if (first + sum.top_count < top_count) sum.carry_out = static_cast<MathType<T>*>(carry);
    sum.out = out;
    sum.size = size;
    const bool takes_packs = is_aligned(out) && std::all_of(sum.tops, sum.tops + sum.top_count, is_aligned);
    const cudaError_t error = takes_packs ? launch(sum_kernel<kWidth, T>, blocks_for(size / kWidth), sum, stream)
                                          : launch(sum_kernel<1, T>, blocks_for(size), sum, stream);
    if (error) return error;
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t launch_sum(Dtype dtype, const void* const* tops, int64_t top_count, void* carry, void* sum, int64_t size,
                       cudaStream_t stream) {
  return with_type(dtype, [&](auto type) {
    return sum_tops(tops, top_count, carry, static_cast<decltype(type)*>(sum), size, stream);
  });
}

}  // namespace torchdag::cuda
