// A boxed call copies its stack and converts each list on it, which takes longer than a small kernel does. So the ops
// that make up most of a tape have their arguments converted once for each set of sizes.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>

#include <functional>

#include "../cpu/bound.h"

namespace torchdag {

// Makes the call, and gives its result if it has one. It is empty for the ops that are called boxed.
// The tensors on the stack must have their memory.
inline std::function<at::Tensor()> unbox(const c10::OperatorHandle& op, const torch::jit::Stack& stack, bool on_cpu) {
  using at::Tensor, at::TensorList;
  const std::string& name = op.schema().name();
  if (on_cpu && (name == "torchdag::fused" || name == "torchdag::gemm")) {
    return [kernel = name == "torchdag::fused" ? bind_fused(stack) : bind_gemm(stack)] { return kernel(), Tensor(); };
  }
  if (name == "torchdag::fused") {
    return [fused = op.typed<void(at::IntArrayRef, at::ArrayRef<double>, TensorList, TensorList, TensorList)>(),
            code = stack[0].toIntVector(), constants = stack[1].toDoubleVector(), inputs = stack[2].toTensorVector(),
            outputs = stack[3].toTensorVector(), sums = stack[4].toTensorVector()] {
      fused.call(code, constants, inputs, outputs, sums);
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
