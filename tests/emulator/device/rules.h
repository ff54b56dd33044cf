// Where torch's CUDA kernels differ from its CPU kernels: which devices they mix, when they wait, how they fail.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"

namespace emulator {

using Names = std::initializer_list<std::string_view>;

bool is_among(std::string_view name, Names names) { return std::find(names.begin(), names.end(), name) != names.end(); }

bool mentions(std::string_view text, Names parts) {
  return std::any_of(parts.begin(), parts.end(), [&](auto part) { return text.find(part) != text.npos; });
}

std::string_view name_of(const c10::OperatorHandle& op) {
  return std::string_view(op.schema().name()).substr(std::strlen("aten::"));
}

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
    if (item.isTensor() && item.toTensor().defined()) tensors.push_back(item.toTensor());
  }
  return tensors;
}

bool takes_indices(std::string_view name) { return is_among(name, {"index", "_index_put_impl_"}); }

void check_devices(const c10::OperatorHandle& op, const torch::jit::Stack& arguments) {
  if (name_of(op) == "copy_") return;
  for (size_t index = 0; index < arguments.size(); ++index) {
    const c10::Argument& formal = op.schema().arguments()[index];
    if (takes_indices(name_of(op)) && formal.name() == "indices") continue;
    for (const at::Tensor& tensor : tensors_in(arguments[index])) {
      TORCH_CHECK(tensor.is_cuda() || (tensor.dim() == 0 && !formal.alias_info()),
                  "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and ",
                  tensor.device(), "! (argument ", formal.name(), " of ", name_of(op), ")");
    }
  }
}

bool copy_waits(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.is_cuda() == from.is_cuda() || to.numel() == 0) return false;
  if (!non_blocking) return true;
  Graph* graph = capture_of(current_stream);
  if (graph && !pinned_memory.holds((to.is_cuda() ? from : to).const_data_ptr()))
    spoil(*graph, "a copy of pageable memory");
  return false;
}

bool indexing_waits(std::string_view name, const torch::jit::Stack& arguments) {
  const auto indices = tensors_in(arguments[1]);
  const auto is_mask = [](const at::Tensor& index) { return index.element_size() == 1; };
  if (name != "index" && arguments[2].toTensor().is_cpu()) {
    // torch copies the number to the device, unless it can call masked_fill_.
    return indices.size() != 1 || !is_mask(indices[0]) || indices[0].is_cpu() || arguments[3].toBool();
  }
  return std::any_of(indices.begin(), indices.end(),
                     [&](const auto& index) { return index.is_cpu() || is_mask(index); });
}

bool waits(const c10::OperatorHandle& op, const torch::jit::Stack& arguments) {
  const std::string_view name = name_of(op);
  if (name == "copy_") return copy_waits(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toBool());
  if (takes_indices(name)) return indexing_waits(name, arguments);
  if (name == "repeat_interleave") return arguments[1].isNone();
  if (is_among(name, {"masked_fill_", "index_fill_"})) {
    return arguments.back().isTensor() && arguments.back().toTensor().is_cuda();
  }
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output) ||
         mentions(name, {"unique", "linalg_eig", "linalg_svd", "ctc_loss"}) ||
         is_among(name, {"nonzero", "masked_select"});
}

// Their CUDA kernels add up a half type in float32, and their CPU kernels do not.
bool sums_in_float32(const c10::OperatorHandle& op) {
  return is_among(name_of(op),
                  {"convolution_backward", "native_layer_norm", "native_layer_norm_backward",
                   "native_group_norm_backward", "avg_pool2d_backward", "max_pool2d_with_indices_backward", "col2im"});
}

// Whether a CPU kernel's error is about values, which only the device would see.
bool is_device_side(const c10::OperatorHandle& op, std::string_view message) {
  if (mentions(message, {"Dimension out of range", "selected index k"})) return false;
  return name_of(op) == "_assert_async" || mentions(message, {"out of bounds", "out of range", "out of DATA bounds",
                                                              "between 0 and 1", "invalid max index"});
}

}  // namespace emulator
