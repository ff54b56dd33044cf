// Argument checks and dtype dispatch, shared by the CPU and CUDA ops.
#pragma once

#include <ATen/core/Tensor.h>

namespace torchdag {

inline void check_type(const char* name, const at::Tensor& tensor, at::ScalarType dtype, at::Device device) {
  TORCH_CHECK(tensor.defined(), name, " is undefined");
  TORCH_CHECK(tensor.scalar_type() == dtype, name, " has dtype ", tensor.scalar_type(), ", expected ", dtype);
  TORCH_CHECK(tensor.device() == device, name, " is on device ", tensor.device(), ", expected ", device);
}

// `like` gives the expected shape and device.
inline void check_like(const char* name, const at::Tensor& tensor, at::ScalarType dtype, const at::Tensor& like) {
  check_type(name, tensor, dtype, like.device());
  TORCH_CHECK(tensor.sizes() == like.sizes(), name, " has shape ", tensor.sizes(), ", expected ", like.sizes());
}

inline void check_contiguous(const char* name, const at::Tensor& tensor, at::ScalarType dtype, const at::Tensor& like) {
  check_like(name, tensor, dtype, like);
  TORCH_CHECK(tensor.is_contiguous(), name, " must be contiguous");
}

inline void check_single(const char* name, const at::Tensor& tensor, at::ScalarType dtype, at::Device device) {
  check_type(name, tensor, dtype, device);
  TORCH_CHECK(tensor.numel() == 1, name, " has ", tensor.numel(), " elements, expected one");
}

inline void check_floating(const char* name, const at::Tensor& tensor) {
  const auto dtype = tensor.scalar_type();
  TORCH_CHECK(dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16 || dtype == at::kHalf, name,
              " has dtype ", dtype, ", expected float32, float64, bfloat16 or float16");
}

// The dtype that arithmetic is done in: float32 for the half types.
inline at::ScalarType math_dtype(at::ScalarType dtype) { return dtype == at::kDouble ? at::kDouble : at::kFloat; }

// Calls `body` with a value of the C++ type of a dtype that passed check_floating.
template <typename Body>
void with_floating_type(at::ScalarType dtype, const Body& body) {
  switch (dtype) {
    case at::kFloat: return body(float{});
    case at::kDouble: return body(double{});
    case at::kBFloat16: return body(at::BFloat16{});
    case at::kHalf: return body(at::Half{});
    default: TORCH_INTERNAL_ASSERT(false, "unchecked dtype ", dtype);
  }
}

}  // namespace torchdag
