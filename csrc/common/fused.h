// The argument checks of a fused element-wise program, shared by the CPU and CUDA ops.
#pragma once

#include <ATen/core/IListRef.h>

#include "bound.h"
#include "checks.h"
#include "formulas.h"

namespace torchdag {

// Slots are numbered: the inputs, the outputs, the constants, and then the values in between.
struct FusedCall {
  c10::SmallVector<const at::Tensor*, 32> operands;  // the inputs and then the outputs
  int64_t inputs, slots;
  at::ScalarType dtype = at::kFloat;  // of all tensors that are not bool

  FusedCall(at::IntArrayRef code, size_t constants, at::TensorList ins, at::TensorList outs, at::TensorList sums)
      : inputs(ins.size()), slots(ins.size() + outs.size() + constants) {
    for (const auto& group : {ins, outs}) {
      for (const at::Tensor& tensor : group) operands.push_back(&tensor);
    }
    TORCH_CHECK(!operands.empty() && operands[0]->dim() >= 2, "fused: it needs a tensor, with two or more axes");
    const at::Tensor& first = *operands[0];
    for (const at::Tensor* tensor : operands) dtype = tensor->scalar_type() == at::kDouble ? at::kDouble : dtype;
    if (!sums.empty() && sums[0].scalar_type() == at::kDouble) dtype = at::kDouble;
    for (const at::Tensor* tensor : operands) {
      check_like("fused: a tensor", *tensor, tensor->scalar_type() == at::kBool ? at::kBool : dtype, first);
    }
    for (const at::Tensor& out : outs) check_writable("fused: an output", out);
    for (const at::Tensor& sum : sums) {
      check_type("fused: a sum", sum, dtype, first.device());
      check_writable("fused: a sum", sum);
      const bool of_planes =
          sum.dim() == first.dim() && std::equal(sum.sizes().begin(), sum.sizes().end() - 2, first.sizes().begin());
      const bool per_row = of_planes && sum.size(-2) == first.size(-2) && sum.size(-1) == 1;
      const bool is_row = sum.dim() == 1 || (of_planes && sum.size(-2) == 1 && sum.stride(-1) == 1);
      TORCH_CHECK(per_row || (is_row && sum.size(-1) == first.size(-1)),
                  "fused: a sum needs one number for each column or row");
    }
    TORCH_CHECK(code.size() % kInstructionSize == 0, "fused: the code ends inside an instruction");
    for (auto step = code.begin(); step < code.end(); step += kInstructionSize) {
      const auto [least, most] = std::minmax_element(step, step + kInstructionSize);
      TORCH_CHECK(*least >= 0 && *most < 1024 && step[0] <= kSum &&
                      (step[0] == kSum ? step[1] < int64_t(sums.size()) : step[1] >= inputs),
                  "fused: an instruction is malformed");
      slots = std::max({slots, step[1] + 1, step[2] + 1, step[3] + 1, step[4] + 1});
    }
  }
};

// A call with its own copy of the op's arguments, which the call points into.
struct FusedProgram {
  explicit FusedProgram(Arguments its)
      : code(its[0].toIntVector()),
        constants(its[1].toDoubleVector()),
        inputs(its[2].toTensorVector()),
        outputs(its[3].toTensorVector()),
        sums(its[4].toTensorVector()) {}
  FusedProgram(const FusedProgram&) = delete;

  std::vector<int64_t> code;
  std::vector<double> constants;
  std::vector<at::Tensor> inputs, outputs, sums;
  FusedCall call{code, constants.size(), inputs, outputs, sums};
};

}  // namespace torchdag
