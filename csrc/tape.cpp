#include "tape.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

namespace torchdag {
namespace {

// Whatever the caller has set, calls run without autograd and autocast, and make ordinary tensors.
struct PlainTensors {
  c10::InferenceMode inference{false};
  c10::AutoGradMode grad{false};
  at::AutoDispatchBelowADInplaceOrView autograd;
  c10::impl::ExcludeDispatchKeyGuard autocast{c10::autocast_dispatch_keyset};
};

bool same_layout(const at::Tensor& first, const at::Tensor& second) {
  for (int64_t axis = 0; axis < first.dim(); ++axis) {
    if (first.size(axis) > 1 && first.stride(axis) != second.stride(axis)) return false;
  }
  return true;
}

}  // namespace

void Tape::add_base(int64_t bytes, c10::Device device) {
  PlainTensors plain;
  bases_.push_back({bytes, device, {}, {}, at::empty({0}, at::device(device)).storage()});
}

void Tape::add_view(int64_t base, at::ScalarType dtype, int64_t offset, Indices shape, Indices strides) {
  PlainTensors plain;
  Base& home = bases_.at(base);
  at::Tensor tensor = at::empty({0}, at::dtype(dtype).device(home.device));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(shape), at::IntArrayRef(strides));
  int64_t last = offset;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    TORCH_CHECK(strides[axis] >= 0, "a view has a negative stride");
    last += (shape[axis] - 1) * strides[axis];
  }
  TORCH_CHECK(offset >= 0 && (tensor.numel() == 0 || (last + 1) * tensor.element_size() <= home.bytes),
              "a view lies outside its base");
  home.views.push_back(views_.size());
  views_.push_back({std::move(tensor), base, offset});
}

// Python sends lists as tuples and views as ("view", index); the schema says what each must become.
c10::IValue Tape::argument(const c10::IValue& value, const c10::TypePtr& type) const {
  if (value.isNone()) return value;
  if (auto optional = type->cast<c10::OptionalType>()) return argument(value, optional->getElementType());
  if (auto list = type->cast<c10::ListType>()) {
    c10::impl::GenericList items(list->getElementType());
    for (const auto& item : value.toTupleRef().elements()) items.push_back(argument(item, list->getElementType()));
    return items;
  }
  if (type->kind() == c10::TypeKind::TensorType) {
    if (value.isTuple()) return views_.at(value.toTupleRef().elements().at(1).toInt()).tensor;
    return at::native::wrapped_scalar_tensor(value.toScalar());
  }
  return type->kind() == c10::TypeKind::FloatType ? c10::IValue(value.toScalar().toDouble()) : value;
}

void Tape::add_call(std::string name, std::string overload, std::vector<std::string> names, c10::IValue values,
                    Indices results) {
  PlainTensors plain;
  Step step{c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()), {}, std::move(results), {}};
  for (const auto& parameter : step.op->schema().arguments()) {
    const auto given = std::find(names.begin(), names.end(), parameter.name());
    step.arguments.push_back(given == names.end()
                                 ? parameter.default_value().value()
                                 : argument(values.toTupleRef().elements().at(given - names.begin()), parameter.type()));
  }
  steps_.push_back(std::move(step));
}

void Tape::add_release(Indices bases) { steps_.push_back({std::nullopt, {}, {}, std::move(bases)}); }

void Tape::set_ends(int64_t given, Indices pooled, Indices returned) {
  given_ = given;
  pooled_ = std::move(pooled);
  returned_ = std::move(returned);
}

void Tape::bind(Base& base, at::Tensor tensor) {
  const int64_t start = tensor.storage_offset() * tensor.element_size();
  const c10::Storage& storage = tensor.storage();
  TORCH_CHECK(tensor.device() == base.device && (base.bytes == 0 || start + base.bytes <= int64_t(storage.nbytes())),
              "a tensor does not fit the plan that it was given to");
  for (const int64_t index : base.views) {
    c10::TensorImpl* view = views_[index].tensor.unsafeGetTensorImpl();
    view->set_storage_keep_dtype(storage);
    view->set_storage_offset(views_[index].offset + start / int64_t(view->itemsize()));
  }
  base.tensor = std::move(tensor);
}

// A kernel that allocates its result may choose other strides than it did when it was recorded.
void Tape::adopt(const View& view, at::Tensor result) {
  const at::Tensor& wanted = view.tensor;
  TORCH_CHECK(result.sizes() == wanted.sizes() && result.dtype() == wanted.dtype(), "a call gave the shape ",
              result.sizes(), ", but ", wanted.sizes(), " when it was recorded");
  if (!same_layout(result, wanted)) {
    result = at::empty_strided(wanted.sizes(), wanted.strides(), result.options()).copy_(result);
  }
  bind(bases_[view.base], std::move(result));
}

void Tape::release(Base& base) {
  if (!base.tensor.defined()) return;
  for (const int64_t index : base.views) {
    views_[index].tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(base.nowhere);
  }
  base.tensor.reset();
}

void Tape::open(std::vector<at::Tensor> given) {
  TORCH_CHECK(given.size() == given_, "a plan takes ", given_, " tensors, not ", given.size());
  for (size_t index = 0; index < given_; ++index) bind(bases_.at(index), std::move(given[index]));
  for (const int64_t index : pooled_) {
    Base& base = bases_.at(index);
    bind(base, pool_->take(base.bytes, base.device));
  }
}

void Tape::run(const Step& step, torch::jit::Stack& stack) {
  if (step.op) {
    stack = step.arguments;
    step.op->callBoxed(stack);
    size_t position = 0;
    const auto take = [&](at::Tensor result) {
      const int64_t view = step.results.at(position++);
      if (view >= 0) adopt(views_.at(view), std::move(result));
    };
    for (size_t index = 0; !step.results.empty() && index < stack.size(); ++index) {
      if (stack[index].isTensorList()) {
        for (at::Tensor& result : stack[index].toTensorVector()) take(std::move(result));
      } else {
        take(stack[index].isTensor() ? std::move(stack[index]).toTensor() : at::Tensor());
      }
    }
    stack.clear();
  }
  for (const int64_t base : step.released) release(bases_.at(base));
}

std::vector<at::Tensor> Tape::close() {
  std::vector<at::Tensor> results;
  for (const int64_t base : returned_) results.push_back(bases_.at(base).tensor);
  for (Base& base : bases_) release(base);
  return results;
}

std::vector<at::Tensor> Tape::replay(std::vector<at::Tensor> given) {
  PlainTensors plain;
  failed_step_ = -1;
  try {
    open(std::move(given));
    torch::jit::Stack stack;
    for (const Step& step : steps_) {
      ++failed_step_;
      run(step, stack);
    }
  } catch (...) {
    close();
    throw;
  }
  return close();
}

TORCH_LIBRARY_FRAGMENT(torchdag, library) {
  library.class_<Pool>("Pool").def(torch::init<>());
  library.class_<Tape>("Tape")
      .def(torch::init<c10::intrusive_ptr<Pool>>())
      .def("add_base", &Tape::add_base)
      .def("add_view", &Tape::add_view)
      .def("add_call", &Tape::add_call)
      .def("add_release", &Tape::add_release)
      .def("set_ends", &Tape::set_ends)
      .def("replay", &Tape::replay)
      .def("failed_step", &Tape::failed_step);
}

}  // namespace torchdag
