// Checking a small kernel's arguments and laying out its loops takes longer than running it. A bound kernel has done
// both. Between its runs its tensors may move, but must keep their sizes and strides, and stay inside their storages.
#pragma once

#include <ATen/core/stack.h>

#include <functional>

namespace torchdag {

using Arguments = c10::ArrayRef<c10::IValue>;  // in the order of the op's schema
using BoundKernel = std::function<void()>;

BoundKernel bind_gemm(Arguments arguments);
BoundKernel bind_fused(Arguments arguments);
BoundKernel bind_fused_on_cuda(Arguments arguments);

}  // namespace torchdag
