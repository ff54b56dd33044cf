// A boxed call copies its stack and converts each list on it, which takes longer than a small kernel does. So the ops
// that make up most of a tape have their arguments converted once. They still go through the dispatcher.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>

#include <functional>

namespace torchdag {

// Makes the call, and gives its result if it has one. It is empty for the ops that are called boxed.
inline std::function<at::Tensor()> unbox(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  using at::Tensor, at::TensorList;
  const std::string& name = op.schema().name();
  if (name == "torchdag::fused") {
    return [fused = op.typed<void(at::IntArrayRef, at::ArrayRef<double>, TensorList, TensorList, TensorList)>(),
            code = stack[0].toIntVector(), constants = stack[1].toDoubleVector(), inputs = stack[2].toTensorVector(),
            outputs = stack[3].toTensorVector(), sums = stack[4].toTensorVector()] {
      fused.call(code, constants, inputs, outputs, sums);
      return Tensor();
    };
  }
  if (name == "torchdag::gemm") {
    return [gemm = op.typed<void(const Tensor&, const Tensor&, const std::optional<Tensor>&, int64_t, const Tensor&)>(),
            a = stack[0].toTensor(), b = stack[1].toTensor(), start = stack[2].toOptional<Tensor>(),
            flipped = stack[3].toInt(), out = stack[4].toTensor()] {
      gemm.call(a, b, start, flipped, out);
      return Tensor();
    };
  }
  if (name == "aten::empty_strided" && op.schema().overload_name().empty()) {
    return [shape = stack[0].toIntVector(), strides = stack[1].toIntVector(),
            dtype = stack[2].toOptional<at::ScalarType>(), layout = stack[3].toOptional<at::Layout>(),
            device = stack[4].toOptional<at::Device>(), pinned = stack[5].toOptional<bool>()] {
      return at::empty_strided(shape, strides, dtype, layout, device, pinned);
    };
  }
  return {};
}

}  // namespace torchdag
