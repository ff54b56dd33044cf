// The part of update that is the same on every device: checking the arguments and reducing them to pointers.
#pragma once

#include <c10/util/SmallVector.h>

#include <optional>
#include <string>

#include "checks.h"
#include "update_rules.h"

namespace torchdag {

struct UpdateCall {
  std::string_view rule;
  at::ScalarType dtype;
  at::Device device;
  c10::SmallVectorImpl<Parameter>& parameters;
  SharedSettings shared;
};

// The op itself, given the function that does the work on one kind of device.
template <void (*kApply)(const UpdateCall&)>
void update(const std::string& rule, at::TensorList data, at::TensorList diffs, at::TensorList history,
            at::ArrayRef<double> lr_mults, at::ArrayRef<double> decays, const at::Tensor& rate,
            const std::optional<at::Tensor>& diff_scale, double momentum, double momentum2, double delta, bool l1,
            at::TensorList masters, const std::optional<at::Tensor>& failed) {
  size_t slots = 0;
  with_rule(rule, [&](auto found) { slots = found.kSlots; });
  TORCH_CHECK(slots > 0, "update: unknown rule \"", rule, "\"");
  const size_t count = data.size();
  TORCH_CHECK(diffs.size() == count && lr_mults.size() == count && decays.size() == count,
              "update: data, diffs, lr_mults and decays differ in length");
  const bool counts_steps = rule == "AdamW";  // in one more history tensor for each parameter
  const size_t needed = (slots + counts_steps) * count;
  TORCH_CHECK(history.size() == needed, "update: ", rule, " needs ", needed, " history tensors, got ", history.size());
  if (count == 0) return;

  check_floating("update: data", data[0]);
  const auto dtype = data[0].scalar_type();
  const auto device = data[0].device();
  check_single("update: rate", rate, at::kDouble, device);
  if (failed) check_single("update: failed", *failed, at::kLong, device);
  if (diff_scale) check_single("update: diff_scale", *diff_scale, math_dtype(dtype), device);
  const size_t master_count = dtype == math_dtype(dtype) ? 0 : count;
  TORCH_CHECK(masters.size() == master_count, "update: the data needs ", master_count, " masters, got ",
              masters.size());

  c10::SmallVector<Parameter, 16> parameters;
  for (size_t index = 0; index < count; ++index) {
    const at::Tensor& values = data[index];
    check_type("update: data", values, dtype, device);
    TORCH_CHECK(values.is_contiguous(), "update: data must be contiguous");
    check_contiguous("update: a diff", diffs[index], math_dtype(dtype), values);
    Parameter parameter{values.mutable_data_ptr(), nullptr, diffs[index].mutable_data_ptr(), {}, nullptr,
                        values.numel(), lr_mults[index], decays[index], delta};
    if (counts_steps) {
      const at::Tensor& steps = history[slots * count + index];
      check_single("update: a count of steps", steps, at::kDouble, device);
      parameter.steps = steps.mutable_data_ptr<double>();
    }
    if (master_count) {
      check_contiguous("update: a master", masters[index], math_dtype(dtype), values);
      parameter.master = masters[index].mutable_data_ptr();
    }
    for (size_t slot = 0; slot < slots; ++slot) {
      const at::Tensor& past = history[slot * count + index];
      check_contiguous("update: a history tensor", past, math_dtype(dtype), values);
      parameter.history[slot] = past.mutable_data_ptr();
    }
    parameters.push_back(parameter);
  }
  const SharedSettings shared{rate.const_data_ptr<double>(), diff_scale ? diff_scale->const_data_ptr() : nullptr,
                              failed ? failed->const_data_ptr<int64_t>() : nullptr, momentum, momentum2, l1};
  kApply({rule, dtype, device, parameters, shared});
}

}  // namespace torchdag
