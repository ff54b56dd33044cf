// split_backward on the CPU. The running sum stays in registers, so each top is read once and the sum written once.
#include "../common/split.h"

#include <ATen/Parallel.h>
#include <torch/library.h>

#include "lanes.h"

namespace torchdag {
namespace {

// Fewer reads than this are over before another thread has woken.
constexpr int64_t kReadsPerThread = 1 << 16;

template <typename T>
void sum_tops(c10::ArrayRef<const void*> tops, T* sum, int64_t size) {
  using Math = at::opmath_type<T>;
  const int64_t grain = std::max<int64_t>(kReadsPerThread / tops.size(), Lanes<Math>::kSize);
  at::parallel_for(0, size, grain, [=](int64_t begin, int64_t end) {
    for_each_lanes<Math>(begin, end, [=](int64_t index, int64_t count) {
      auto total = Lanes<Math>::load(static_cast<const T*>(tops[0]) + index, count);
      for (size_t top = 1; top < tops.size(); ++top) {
        total = total + Lanes<Math>::load(static_cast<const T*>(tops[top]) + index, count);
      }
      total.store(sum + index, count);
    });
  });
}

void split_backward_cpu(const at::ITensorListRef& top_diffs, const at::Tensor& bottom_diff) {
  split_backward(top_diffs, bottom_diff, [](c10::ArrayRef<const void*> tops, const at::Tensor& sum) {
    with_floating_type(sum.scalar_type(), [&](auto type) {
      sum_tops(tops, static_cast<decltype(type)*>(sum.mutable_data_ptr()), sum.numel());
    });
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(torchdag, CPU, library) { library.impl("split_backward", TORCH_FN(split_backward_cpu)); }

}  // namespace torchdag
