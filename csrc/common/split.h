// The part of split_backward that is the same on every device: checks, and reducing any layout to a dense one.
#pragma once

#include <ATen/core/IListRef.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <vector>

#include "checks.h"

namespace torchdag {

// Whether element i of a top's memory can be added into element i of the dense sum's, in any order of i.
inline bool lines_up(const at::Tensor& top, const at::Tensor& sum) {
  const auto sizes = sum.sizes(), strides = sum.strides(), top_strides = top.strides();
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] != 1 && top_strides[axis] != strides[axis]) return false;
  }
  const auto top_start = reinterpret_cast<uintptr_t>(top.const_data_ptr());
  const auto sum_start = reinterpret_cast<uintptr_t>(sum.const_data_ptr());
  const uintptr_t distance = top_start > sum_start ? top_start - sum_start : sum_start - top_start;
  return distance == 0 || distance >= sum.nbytes();
}

// sum_dense(tops, sum) is given at least one pointer, each to sum.numel() elements in the order of sum's memory.
template <typename SumDense>
void split_backward(const at::ITensorListRef& top_diffs, const at::Tensor& bottom_diff, const SumDense& sum_dense) {
  check_floating("split_backward: bottom_diff", bottom_diff);
  for (const at::Tensor& top : top_diffs) {
    check_like("split_backward: a top diff", top, bottom_diff.scalar_type(), bottom_diff);
  }
  if (bottom_diff.numel() == 0) return;

  const bool dense = bottom_diff.is_non_overlapping_and_dense();
  const at::Tensor sum = dense ? bottom_diff : bottom_diff.new_empty(bottom_diff.sizes());
  c10::SmallVector<const void*, 32> tops;
  std::vector<at::Tensor> copies;
  for (const at::Tensor& top : top_diffs) {
    if (lines_up(top, sum)) {
      tops.push_back(top.const_data_ptr());
    } else {
      copies.push_back(sum.new_empty_strided(sum.sizes(), sum.strides()).copy_(top));
      tops.push_back(copies.back().const_data_ptr());
    }
  }
  if (tops.empty()) {
    sum.zero_();
  } else {
    sum_dense(c10::ArrayRef<const void*>(tops), sum);
  }
  if (!dense) bottom_diff.copy_(sum);
}

}  // namespace torchdag
