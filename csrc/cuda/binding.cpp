// Registers the CUDA kernels. Each runs on its tensors' device, on that device's current stream.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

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
  const size_t count = call.parameters.size();
  c10::DataPtr corrections;
  if (call.parameters[0].steps) corrections = c10::GetAllocator(at::kCUDA)->allocate(count * sizeof(Corrections));
  C10_CUDA_CHECK(launch_update(to_dtype(call.dtype), call.rule, call.parameters.data(), count, call.shared,
                               static_cast<Corrections*>(corrections.get()), c10::cuda::getCurrentCUDAStream()));
}

template <typename Label>
void check_labels(const at::Tensor& labels, LabelCheck check) {
  const at::Tensor contiguous = labels.contiguous();
  check.labels = contiguous.const_data_ptr();
  C10_CUDA_CHECK(launch_label_check<Label>(check, c10::cuda::getCurrentCUDAStream()));
}

void flag_indices_cuda(const at::Tensor& labels, int64_t count, bool wraps, std::optional<int64_t> ignore_label,
                       int64_t ignored_as, int64_t site, const at::Tensor& out, const at::Tensor& record,
                       const at::Tensor& notice) {
  check_memory("flag_indices: labels", labels);
  TORCH_CHECK(!labels.is_complex(), "flag_indices: labels have dtype ", labels.scalar_type(), ", expected a real one");
  TORCH_CHECK(count >= 0, "flag_indices: count is ", count, ", expected 0 or more");
  check_contiguous("flag_indices: out", out, at::kLong, labels);
  check_type("flag_indices: record", record, at::kLong, labels.device());
  TORCH_CHECK(record.numel() == 4 && record.is_contiguous(), "flag_indices: record must be four numbers in a row");
  check_single("flag_indices: notice", notice, at::kLong, at::kCPU);
  if (labels.numel() == 0) return;

  const c10::cuda::CUDAGuard guard(labels.device());
  void* notice_on_device;
  C10_CUDA_CHECK(cudaHostGetDevicePointer(&notice_on_device, notice.mutable_data_ptr(), 0));  // fails unless pinned
  LabelCheck check{nullptr, out.mutable_data_ptr<int64_t>(), labels.numel(), wraps ? -count : 0, count};
  check.ignores = ignore_label.has_value();
  check.ignore_label = ignore_label.value_or(0);
  check.ignored_as = ignored_as;
  check.site = site;
  check.record = record.mutable_data_ptr<int64_t>();
  check.notice = static_cast<int64_t*>(notice_on_device);
  switch (labels.scalar_type()) {
    case at::kLong: return check_labels<int64_t>(labels, check);
    case at::kInt: return check_labels<int32_t>(labels, check);
    case at::kBool:
    case at::kByte: return check_labels<uint8_t>(labels, check);
    case at::kFloat: return check_labels<float>(labels, check);
    default:
      if (labels.is_floating_point()) return check_labels<double>(labels.to(at::kDouble), check);
      return check_labels<int64_t>(labels.to(at::kLong), check);
  }
}

void uniform_cuda(const at::Tensor& key, int64_t stream, const at::Tensor& out) {
  check_single("uniform: key", key, at::kLong, out.device());
  check_contiguous("uniform: out", out, at::kFloat, out);
  if (out.numel() == 0) return;
  const c10::cuda::CUDAGuard guard(out.device());
  C10_CUDA_CHECK(launch_uniform(key.const_data_ptr<int64_t>(), stream, out.mutable_data_ptr<float>(), out.numel(),
                                c10::cuda::getCurrentCUDAStream()));
}

// Loading the library registers its kernels. The loader takes them back if they fail its checks.
void use_cuda_kernels(bool used) {
  static auto& library = *new std::optional<torch::Library>;
  library.reset();
  if (!used) return;
  library.emplace(torch::Library::IMPL, "torchdag", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl("split_backward", TORCH_FN(split_backward_cuda));
  library->impl("update", TORCH_FN(update<update_cuda>));
  library->impl("flag_indices", TORCH_FN(flag_indices_cuda));
  library->impl("uniform", TORCH_FN(uniform_cuda));
}

[[maybe_unused]] const bool kRegistered = (use_cuda_kernels(true), true);

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchdag, library) { library.def("use_cuda_kernels", use_cuda_kernels); }

}  // namespace torchdag::cuda
