// The part of update that is the same on every device: checking the arguments and reducing them to pointers.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <optional>
#include <string>

#include "checks.h"
#include "update_rules.h"

namespace torchdag {

struct UpdateCall {
  std::string_view rule;
  at::ScalarType dtype;
  at::Device device;
  c10::ArrayRef<Parameter> parameters;
  SharedSettings shared;
};

// Counts one of AdamW's updates of a parameter, and folds the bias corrections into that parameter's settings.
inline void count_step(Parameter& parameter, double& steps, double momentum, double momentum2) {
  steps += 1;
  const double correction = 1 - std::pow(momentum, steps), root_correction2 = std::sqrt(1 - std::pow(momentum2, steps));
  parameter.decay *= parameter.rate;
  parameter.rate *= root_correction2 / correction;
  parameter.delta *= root_correction2;
}

// The op itself, given the function that does the work on one kind of device.
template <void (*kApply)(const UpdateCall&)>
void update(const std::string& rule, at::TensorList data, at::TensorList diffs, at::TensorList history,
            at::ArrayRef<double> lr_mults, at::ArrayRef<double> decays, const at::Tensor& rate,
            const std::optional<at::Tensor>& diff_scale, double momentum, double momentum2, double delta, bool l1,
            at::TensorList masters) {
  size_t slots = 0;
  with_rule(rule, [&](auto found) { slots = found.kSlots; });
  TORCH_CHECK(slots > 0, "update: unknown rule \"", rule, "\"");
  const size_t count = data.size();
  TORCH_CHECK(diffs.size() == count && lr_mults.size() == count && decays.size() == count,
              "update: data, diffs, lr_mults and decays differ in length");
  const bool counts_steps = rule == "AdamW";  // in one more history tensor for each parameter
  const size_t needed = (slots + counts_steps) * count;
  TORCH_CHECK(history.size() == needed, "update: ", rule, " needs ", needed, " history tensors, got ", history.size());
  for (const at::Tensor& steps : history.slice(slots * count)) {
    check_single("update: a count of steps", steps, at::kDouble, at::kCPU);
  }
  check_single("update: rate", rate, at::kDouble, at::kCPU);
  if (count == 0) return;

  check_floating("update: data", data[0]);
  const auto dtype = data[0].scalar_type();
  const auto device = data[0].device();
  if (diff_scale) check_single("update: diff_scale", *diff_scale, math_dtype(dtype), device);
  const size_t master_count = dtype == math_dtype(dtype) ? 0 : count;
  TORCH_CHECK(masters.size() == master_count, "update: the data needs ", master_count, " masters, got ",
              masters.size());
  const double base_rate = *rate.const_data_ptr<double>();

  c10::SmallVector<Parameter, 16> parameters;
  for (size_t index = 0; index < count; ++index) {
    const at::Tensor& values = data[index];
    check_type("update: data", values, dtype, device);
    TORCH_CHECK(values.is_contiguous(), "update: data must be contiguous");
    check_contiguous("update: a diff", diffs[index], math_dtype(dtype), values);
    Parameter parameter{values.mutable_data_ptr(), nullptr, diffs[index].mutable_data_ptr(), {}, values.numel(),
                        base_rate * lr_mults[index], decays[index], delta};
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
  for (size_t index = 0; counts_steps && index < count; ++index) {  // only now, so that a refused call changes nothing
    count_step(parameters[index], *history[slots * count + index].mutable_data_ptr<double>(), momentum, momentum2);
  }
  const auto is_empty = [](const Parameter& parameter) { return parameter.size == 0; };
  parameters.erase(std::remove_if(parameters.begin(), parameters.end(), is_empty), parameters.end());
  const SharedSettings shared{diff_scale ? diff_scale->const_data_ptr() : nullptr, momentum, momentum2, l1};
  kApply({rule, dtype, device, parameters, shared});
}

}  // namespace torchdag
