// Several axes of a tensor, walked as if they were one.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

namespace torchdag {

class Axes {
 public:
  // The `count` axes from `first` on, of which the last `flipped` run backwards.
  Axes(const at::Tensor& tensor, int64_t first, int64_t count, int64_t flipped = 0) {
    for (int64_t axis = first; axis < first + count; ++axis) {
      const int64_t size = tensor.sizes()[axis];
      int64_t stride = tensor.strides()[axis];
      if (axis >= first + count - flipped) origin_ += (size - 1) * stride, stride = -stride;
      if (size == 1) continue;
      if (!axes_.empty() && axes_.back().stride == size * stride) {
        axes_.back() = {axes_.back().size * size, stride};
      } else {
        axes_.push_back({size, stride});
      }
    }
    if (axes_.empty()) axes_.push_back({1, 1});
  }

  bool is_even() const { return axes_.size() == 1; }
  bool is_dense() const { return is_even() && last_stride() == 1; }
  int64_t last_stride() const { return axes_.back().stride; }

  int64_t offset(int64_t position) const {
    int64_t offset = origin_;
    for (size_t axis = axes_.size() - 1; axis > 0; position /= axes_[axis--].size) {
      offset += position % axes_[axis].size * axes_[axis].stride;
    }
    return offset + position * axes_[0].stride;
  }

  void offsets(int64_t first, int64_t count, int64_t* table) const {
    const auto [size, stride] = axes_.back();
    for (int64_t done = 0, skip = is_even() ? 0 : first % size; done < count; skip = 0) {
      const int64_t start = offset(first + done), run = std::min(count - done, size - skip);
      for (int64_t index = 0; index < run; ++index) table[done + index] = start + index * stride;
      done += run;
    }
  }

 private:
  struct Axis {
    int64_t size, stride;
  };
  c10::SmallVector<Axis, 4> axes_;
  int64_t origin_ = 0;
};

}  // namespace torchdag
