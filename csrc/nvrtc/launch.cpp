// A fused element-wise program on CUDA: one launch of the kernel that torchdag/kernels/codegen.py writes for it.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

#include "../common/bound.h"
#include "../common/fused.h"
#include "driver.h"

namespace torchdag {
namespace {

constexpr int64_t kThreads = 256;      // as in codegen.py
constexpr int64_t kMostBlocks = 4096;  // a few for each multiprocessor; beyond that, each thread takes more elements

// The fields of `Form` in codegen.py: all that a kernel's source depends on.
std::vector<int64_t> form_of(const FusedCall& call, at::IntArrayRef code, int64_t constants) {
  int64_t reach = call.operands[0]->numel();
  for (const at::Tensor* tensor : call.operands) {
    int64_t last = 0;
    for (int64_t axis = 0; axis < tensor->dim(); ++axis) last += (tensor->size(axis) - 1) * tensor->stride(axis);
    reach = std::max(reach, last);
  }
  std::vector<int64_t> form{call.dtype == at::kDouble, reach > INT32_MAX, call.operands[0]->dim(),
                            call.inputs,               constants,         int64_t(call.operands.size())};
  for (const at::Tensor* tensor : call.operands) form.push_back(tensor->scalar_type() == at::kBool);
  form.insert(form.end(), code.begin(), code.end());
  return form;
}

// Only the first use of a form on a device goes into Python, for the compiled kernel.
const driver::Kernel& find_kernel(const std::vector<int64_t>& form, int device) {
  static std::mutex mutex;
  static auto& kernels = *new std::map<std::pair<int, std::vector<int64_t>>, driver::Kernel>;  // outlives all threads
  {
    const std::lock_guard<std::mutex> guard(mutex);
    if (const auto found = kernels.find({device, form}); found != kernels.end()) return found->second;
  }
  torch::jit::Stack stack{form, device};  // with no lock held, since Python's is taken
  c10::Dispatcher::singleton().findSchemaOrThrow("torchdag::fused_image", "").callBoxed(stack);
  const driver::Kernel kernel(stack[0].toTensor().const_data_ptr(), "fused", device);
  const std::lock_guard<std::mutex> guard(mutex);
  return kernels.try_emplace({device, form}, kernel).first->second;
}

// The kernel's struct of arguments, whose fields all take eight bytes. The tensors' addresses come first.
std::vector<int64_t> pack_arguments(const FusedCall& call, at::ArrayRef<double> constants) {
  const at::Tensor& first = *call.operands[0];
  std::vector<int64_t> words(call.operands.size());
  words.push_back(first.numel());
  words.insert(words.end(), first.sizes().begin(), first.sizes().end());
  for (const at::Tensor* tensor : call.operands) {
    words.insert(words.end(), tensor->strides().begin(), tensor->strides().end());
  }
  for (const double constant : constants) {
    const float rounded = constant;
    int64_t& word = words.emplace_back(0);
    if (call.dtype == at::kDouble) {
      std::memcpy(&word, &constant, sizeof(constant));
    } else {
      std::memcpy(&word, &rounded, sizeof(rounded));
    }
  }
  return words;
}

void fused_cuda(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  bind_fused_on_cuda(torch::jit::last(*stack, 5))();
  torch::jit::drop(*stack, 5);
}

}  // namespace

BoundKernel bind_fused_on_cuda(Arguments arguments) {
  const FusedProgram program(arguments);
  const at::Tensor& first = *program.call.operands[0];
  TORCH_CHECK(first.numel() > 0 && first.is_cuda(), "fused: the tensors are empty, or not on a GPU");
  TORCH_CHECK(program.sums.empty(), "fused: on a GPU it makes no sums");
  const auto* kernel = &find_kernel(form_of(program.call, program.code, program.constants.size()), first.get_device());
  const unsigned blocks = std::min((first.numel() + kThreads - 1) / kThreads, kMostBlocks);
  std::vector<at::Tensor> operands;
  for (const at::Tensor* tensor : program.call.operands) operands.push_back(*tensor);

  return [kernel, blocks, operands, words = pack_arguments(program.call, program.constants)]() mutable {
    for (size_t index = 0; index < operands.size(); ++index) {
      words[index] = reinterpret_cast<intptr_t>(operands[index].const_data_ptr());
    }
    kernel->launch(blocks, kThreads, words.data());
  };
}

TORCH_LIBRARY_IMPL(torchdag, CUDA, library) {
  library.impl("fused", torch::CppFunction::makeFromBoxedFunction<&fused_cuda>());
}

}  // namespace torchdag
