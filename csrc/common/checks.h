// Argument checks and dtype dispatch, shared by the CPU and CUDA ops.
#pragma once

#include <ATen/core/Tensor.h>

namespace torchdag {

// More elements or bytes than any memory has, yet far enough from int64's end that sums and small multiples fit.
constexpr int64_t kHuge = int64_t{1} << 48;

// The bytes that a storage really has. That of a fake or a lazily zero tensor has a size but no address.
inline int64_t bytes_held(const c10::Storage& storage) { return storage.data() ? storage.nbytes() : 0; }

// How much further on, in elements, a tensor that starts at `offset` could lie in so many bytes; negative if it is out.
inline int64_t room_left(const at::Tensor& tensor, int64_t offset, int64_t bytes) {
  if (tensor.numel() == 0) return kHuge;
  if (offset < 0 || tensor.numel() > kHuge) return -1;
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t room = (bytes >> __builtin_ctzll(tensor.element_size())) - 1 - offset;  // a small net would notice a division
  for (size_t axis = 0; axis < sizes.size() && room >= 0; ++axis) {
    int64_t span;
    if (__builtin_mul_overflow(sizes[axis] - 1, strides[axis], &span) || span < 0) return -1;
    room -= span;
  }
  return room;
}

// torch lets a storage shrink under its tensors.
inline void check_memory(const char* name, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.defined(), name, " is undefined");
  TORCH_CHECK(room_left(tensor, tensor.storage_offset(), bytes_held(tensor.storage())) >= 0, name, " of shape ",
              tensor.sizes(), " does not lie inside its storage of ", bytes_held(tensor.storage()), " bytes");
}

// Like torch, this looks for no overlap but an expanded axis. Any other gives wrong numbers, but stays in bounds.
inline void check_writable(const char* name, const at::Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    TORCH_CHECK(strides[axis] != 0 || sizes[axis] < 2 || tensor.numel() == 0, name, " is expanded, so it cannot be written");
  }
}

inline void check_type(const char* name, const at::Tensor& tensor, at::ScalarType dtype, at::Device device) {
  check_memory(name, tensor);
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
  check_memory(name, tensor);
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
