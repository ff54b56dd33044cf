// A boxed call copies its stack and converts each list on it, which takes longer than a small kernel does. So the ops
// that make up most of a tape have their arguments converted once for each set of sizes.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>

#include <functional>

#include "../common/bound.h"

namespace torchdag {

// Makes the call, and gives its result if it has one. It is empty for the ops that are called boxed.
// The tensors on the stack must have their memory.
inline std::function<at::Tensor()> unbox(const c10::OperatorHandle& op, const torch::jit::Stack& stack,
                                         c10::DeviceType device) {
  const std::string& name = op.schema().name();
  BoundKernel kernel;
  if (name == "torchdag::gemm" && device == at::kCPU) kernel = bind_gemm(stack);
  if (name == "torchdag::fused" && device == at::kCPU) kernel = bind_fused(stack);
  if (name == "torchdag::fused" && device == at::kCUDA) kernel = bind_fused_on_cuda(stack);
  if (kernel) return [kernel = std::move(kernel)] { return kernel(), at::Tensor(); };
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
