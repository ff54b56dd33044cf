// ATen's ops on the device: each runs its CPU kernel on aliases of the same memory.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include "generator.h"
#include "rules.h"

namespace emulator {

using torch::jit::Stack;

const c10::DispatchKeySet kKeys(c10::DispatchKey::CUDA), kHostKeys(c10::DispatchKey::CPU);

at::Tensor tensor_over(c10::Storage storage, const at::Tensor& like) {
  const c10::DispatchKeySet keys = storage.device().is_cuda() ? kKeys : kHostKeys;
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  impl._set_conj(like.is_conj()), impl._set_neg(like.is_neg());
  if (like.unsafeGetTensorImpl()->is_wrapped_number()) impl.set_wrapped_number(true);
  return tensor;
}

c10::Storage new_storage(size_t bytes, c10::Allocator* allocator) {
  return c10::Storage(c10::Storage::use_byte_size_t(), bytes, allocator, /*resizable=*/true);
}

void copy_bytes(void* to, const c10::Storage& from) {
  if (from.nbytes() > 0) std::memcpy(to, from.data(), from.nbytes());
}

c10::Storage copy_of(const c10::Storage& storage, c10::Allocator* allocator) {
  c10::Storage copy = new_storage(storage.nbytes(), allocator);
  copy_bytes(copy.mutable_data(), storage);
  return copy;
}

template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

void resize(c10::StorageImpl& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr data = device_memory.allocate(bytes);
  if (storage.data() && data) std::memcpy(data.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

// A call's arguments as the CPU kernel sees them. They hold addresses only, and keep no device memory alive.
class HostCall {
 public:
  Stack arguments;

  // With `stand_in`, the tensors lie in new memory that is full of that number.
  HostCall(const c10::OperatorHandle& op, const Stack& given, std::optional<int> stand_in = {}) {
    for (size_t index = 0; index < given.size(); ++index) {
      const c10::IValue& value = given[index];
      if (op.schema().arguments()[index].name() == "generator") {
        const at::Generator generator = value.isNone() ? default_generator : value.toGenerator();
        TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
        arguments.push_back(generator.get<Generator>()->on_host);
      } else if (value.isDevice()) {
        arguments.push_back(c10::Device(c10::kCPU));
      } else {
        arguments.push_back(map_tensors(value, [&](const at::Tensor& tensor) { return alias(op, tensor, stand_in); }));
      }
    }
  }

  // The caller's tensor for a result that is one of the arguments, resized as the kernel has resized that.
  std::optional<at::Tensor> original(const at::Tensor& result, bool keep_values) const {
    for (const auto& [tensor, alias] : aliases_) {
      if (!alias.is_same(result)) continue;
      if (alias.storage().nbytes() > tensor.storage().nbytes()) {
        resize(*tensor.storage().unsafeGetStorageImpl(), alias.storage().nbytes());
        if (keep_values) copy_bytes(tensor.storage().mutable_data(), alias.storage());
      }
      if (alias.sizes() != tensor.sizes() || alias.strides() != tensor.strides()) {
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides());
      }
      return tensor;
    }
    return std::nullopt;
  }

 private:
  at::Tensor alias(const c10::OperatorHandle& op, const at::Tensor& tensor, std::optional<int> stand_in) {
    c10::Storage storage;
    for (const auto& [earlier, alias] : aliases_) {  // Kernels look for arguments that are the same, or overlap.
      if (earlier.is_same(tensor)) return alias;
      if (earlier.is_alias_of(tensor)) storage = alias.storage();
    }
    const c10::Storage& memory = tensor.storage();
    if (tensor.is_cpu() && name_of(op) != "copy_") {  // A number travels with the launch.
      return tensor_over(copy_of(memory, c10::GetAllocator(c10::kCPU)), tensor);
    }
    if (!storage && stand_in) storage = new_storage(memory.nbytes(), c10::GetAllocator(c10::kCPU));
    if (!storage) {
      c10::DataPtr address(const_cast<void*>(memory.data()), c10::kCPU);
      storage = {c10::Storage::use_byte_size_t(), memory.nbytes(), std::move(address), c10::GetAllocator(c10::kCPU),
                 true};
    }
    at::Tensor alias = aliases_.emplace_back(tensor, tensor_over(storage, tensor)).second;
    if (stand_in) alias.fill_(*stand_in);
    return alias;
  }

  std::vector<std::pair<at::Tensor, at::Tensor>> aliases_;
};

// Kernels call other ops, which autograd, autocast and Python's modes must not see.
struct InsideKernel {
  c10::impl::ForceDispatchKeyGuard only_backends{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks};
  at::DisableRecordFunctionGuard unprofiled;
};

Stack run_in_float32(const c10::OperatorHandle& op, const Stack& arguments) {
  const at::ScalarType half = arguments[0].toTensor().scalar_type();
  const auto widen = [&](const at::Tensor& tensor) {
    return tensor.scalar_type() == half ? tensor.to(at::kFloat) : tensor;
  };
  Stack stack;
  for (const c10::IValue& argument : arguments) stack.push_back(map_tensors(argument, widen));
  op.redispatchBoxed(kHostKeys, &stack);
  if (op.schema().arguments().back().is_out()) {
    return {arguments.back().toTensor().resize_as_(stack[0].toTensor()).copy_(stack[0].toTensor())};
  }
  const size_t narrowed = name_of(op) == "native_layer_norm" ? 1 : stack.size();  // Its statistics stay float32.
  for (size_t index = 0; index < narrowed; ++index) {
    stack[index] = map_tensors(stack[index], [&](const at::Tensor& tensor) { return tensor.to(half); });
  }
  return stack;
}

Stack run_on_host(const c10::OperatorHandle& op, Stack stack) {
  const InsideKernel inside;
  if (sums_in_float32(op) && c10::isReducedFloatingType(stack[0].toTensor().scalar_type()))
    return run_in_float32(op, stack);
  try {
    op.redispatchBoxed(kHostKeys, &stack);
  } catch (const c10::Error& error) {
    TORCH_CHECK(!is_device_side(op, error.msg()), "CUDA error: device-side assert triggered in ", name_of(op));
    throw;
  }
  return stack;
}

// Runs the call and returns its results on the device. With `stand_in`, only their shapes mean anything.
Stack run(const c10::OperatorHandle& op, const Stack& arguments, std::optional<int> stand_in = {}) {
  const InsideKernel inside;
  const HostCall call(op, arguments, stand_in);
  Stack results = run_on_host(op, call.arguments);
  for (c10::IValue& result : results) {
    result = map_tensors(result, [&](const at::Tensor& tensor) {
      if (auto original = call.original(tensor, !stand_in)) return *original;
      const c10::Storage& values = tensor.storage();
      return tensor_over(stand_in ? new_storage(values.nbytes(), &device_memory) : copy_of(values, &device_memory),
                         tensor);
    });
  }
  return results;
}

// The arguments' values do not exist yet, so the results' shapes come from a run on made-up ones.
Stack capture(const c10::OperatorHandle& op, const Stack& arguments) {
  Stack results;
  try {
    results = run(op, arguments, 0);  // Any index may be 0,
  } catch (const std::exception&) {
    results = run(op, arguments, 1);  // but a divisor may not.
  }
  std::vector<void*> addresses;
  for (const c10::IValue& result : results) {
    for (const at::Tensor& tensor : tensors_in(result)) addresses.push_back(tensor.storage().mutable_data());
  }
  enqueue(current_stream, [op, frozen = HostCall(op, arguments).arguments, addresses] {
    auto address = addresses.begin();
    for (const c10::IValue& result : run_on_host(op, frozen)) {
      for (const at::Tensor& tensor : tensors_in(result)) {
        if (void* to = *address++; to != tensor.storage().data()) copy_bytes(to, tensor.storage());
      }
    }
  });
  return results;
}

void kernel(const c10::OperatorHandle& op, Stack* stack) {
  const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  check_devices(op, arguments);
  if (waits(op, arguments)) wait_for(current_stream, std::string(name_of(op)));
  for (c10::IValue& result : capture_of(current_stream) ? capture(op, arguments) : run(op, arguments)) {
    stack->push_back(std::move(result));
  }
}

// For ops that read no values, whose CPU kernels suit any device.
void metadata_kernel(const c10::OperatorHandle& op, Stack* stack) { op.redispatchBoxed(kHostKeys, stack); }

// The ops that allocate, and those that have no CPU kernel.

using Dtype = std::optional<at::ScalarType>;
using Layout = std::optional<at::Layout>;
using Device = std::optional<at::Device>;
using Format = std::optional<at::MemoryFormat>;

at::Tensor empty(at::IntArrayRef shape, Dtype dtype, Layout, Device device, std::optional<bool> pin, Format format) {
  DeviceGuard().setDevice(device.value_or(kDevice));
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  return at::detail::empty_generic(shape, &device_memory, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides, Dtype dtype, Layout, Device device,
                         std::optional<bool>) {
  DeviceGuard().setDevice(device.value_or(kDevice));
  return at::detail::empty_strided_generic(shape, strides, &device_memory, kKeys, c10::dtype_or_default(dtype));
}

at::Tensor& set_empty(at::Tensor& tensor) { return tensor.set_(new_storage(0, &device_memory), 0, {0}, {}); }

void record_stream(at::Tensor&, at::Stream) { ++recorded_on_streams; }

void register_operators() {
  torch::Library& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library.impl("empty.memory_format", &empty).impl("empty_strided", &empty_strided);
  library.impl("set_", &set_empty).impl("record_stream", &record_stream);
  for (const c10::OperatorName& full_name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(full_name);
    if (!op || !full_name.name.starts_with("aten::") || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    const std::string_view name = name_of(*op);
    // These have one kernel for all devices, which looks for code that a CPU build lacks.
    const bool chooses =
        is_among(name, {"copy_", "_convolution", "convolution_backward"}) && full_name.overload_name == "";
    if (!chooses && !op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) continue;
    if (mentions(name, {"mkldnn", "_for_cpu", "slow_conv3d"})) continue;  // A GPU has none of these.
    const auto& returns = op->schema().returns();
    const bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
    const bool reads_no_values = is_view || is_among(name, {"resize_", "set_", "is_set_to"});
    library.impl(c10::toString(full_name).c_str(), reads_no_values
                                                       ? torch::CppFunction::makeFromBoxedFunction<metadata_kernel>()
                                                       : torch::CppFunction::makeFromBoxedFunction<kernel>());
  }
}

}  // namespace emulator
