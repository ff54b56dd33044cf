// Registers the CUDA kernels. Each runs on its tensors' device, on that device's current stream.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "../common/fused.h"
#include "../common/split.h"
#include "../common/update.h"
#include "launch.h"

namespace torchdag::cuda {
namespace {

Dtype to_dtype(at::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat: return Dtype::kFloat32;
    case at::kDouble: return Dtype::kFloat64;
    case at::kBFloat16: return Dtype::kBFloat16;
    case at::kHalf: return Dtype::kFloat16;
    default: TORCH_INTERNAL_ASSERT(false, "unchecked dtype ", dtype);
  }
}

void split_backward_cuda(const at::ITensorListRef& top_diffs, const at::Tensor& bottom_diff) {
  split_backward(top_diffs, bottom_diff, [](c10::ArrayRef<const void*> tops, const at::Tensor& sum) {
    const c10::cuda::CUDAGuard guard(sum.device());
    const int64_t top_count = tops.size();
    at::Tensor carry;
    if (top_count > kTopsPerLaunch) {
      carry = sum.new_empty({sum.numel()}, sum.options().dtype(math_dtype(sum.scalar_type())));
    }
    C10_CUDA_CHECK(launch_sum(to_dtype(sum.scalar_type()), tops.data(), top_count,
                              carry.defined() ? carry.mutable_data_ptr() : nullptr, sum.mutable_data_ptr(), sum.numel(),
                              c10::cuda::getCurrentCUDAStream()));
  });
}

void update_cuda(const UpdateCall& call) {
  const c10::cuda::CUDAGuard guard(call.device);
  C10_CUDA_CHECK(launch_update(to_dtype(call.dtype), call.rule, call.parameters.data(), call.parameters.size(),
                               call.shared, c10::cuda::getCurrentCUDAStream()));
}

void fused_cuda(at::IntArrayRef code, at::ArrayRef<double> constants, at::TensorList inputs, at::TensorList outputs,
                at::TensorList sums) {
  const FusedCall call(code, constants.size(), inputs, outputs, sums);
  const at::Tensor& first = *call.operands[0];
  FusedProgram program{};
  program.size = first.numel(), program.axes = first.dim(), program.inputs = call.inputs;
  program.operand_count = call.operands.size(), program.constant_count = constants.size();
  program.code_size = code.size();
  TORCH_CHECK(sums.empty() && program.axes <= program.kMostAxes && program.operand_count <= program.kMostOperands &&
                  program.constant_count <= program.kMostConstants && code.size() <= sizeof(program.code) &&
                  call.slots <= program.kMostSlots,
              "fused: the program has sums, or is too large for the CUDA kernel");
  std::copy(code.begin(), code.end(), program.code);
  std::copy(constants.begin(), constants.end(), program.constants);
  std::copy(first.sizes().begin(), first.sizes().end(), program.shape);
  for (int index = 0; index < program.operand_count; ++index) {
    const at::Tensor& tensor = *call.operands[index];
    program.operands[index] = {const_cast<void*>(tensor.const_data_ptr()), {}, tensor.scalar_type() == at::kBool};
    std::copy(tensor.strides().begin(), tensor.strides().end(), program.operands[index].strides);
  }
  const c10::cuda::CUDAGuard guard(first.device());
  C10_CUDA_CHECK(launch_fused(to_dtype(call.dtype), program, c10::cuda::getCurrentCUDAStream()));
}

void uniform_cuda(const at::Tensor& key, int64_t stream, const at::Tensor& out) {
  check_single("uniform: key", key, at::kLong, out.device());
  check_contiguous("uniform: out", out, at::kFloat, out);
  if (out.numel() == 0) return;
  const c10::cuda::CUDAGuard guard(out.device());
  C10_CUDA_CHECK(launch_uniform(key.const_data_ptr<int64_t>(), stream, out.mutable_data_ptr<float>(), out.numel(),
                                c10::cuda::getCurrentCUDAStream()));
}

}  // namespace

TORCH_LIBRARY_IMPL(torchdag, CUDA, library) {
  library.impl("split_backward", TORCH_FN(split_backward_cuda));
  library.impl("update", TORCH_FN(update<update_cuda>));
  library.impl("fused", TORCH_FN(fused_cuda));
  library.impl("uniform", TORCH_FN(uniform_cuda));
}

}  // namespace torchdag::cuda
