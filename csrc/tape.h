// Native replay: recorded ATen calls, run through the dispatcher with no Python and no GIL.
//
// Calls take views, and each view lies in a base. A tape owns no memory: binding a base to a tensor moves all of
// its views there, so one tape serves any scope. torchdag/kernels/tape.py describes tapes and has the plain twin.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/custom_class.h>

#include <optional>
#include <string>
#include <vector>

#include "pool.h"

namespace torchdag {

using Indices = std::vector<int64_t>;

class Tape : public torch::CustomClassHolder {
 public:
  explicit Tape(c10::intrusive_ptr<Pool> pool) : pool_(std::move(pool)) {}

  void add_base(int64_t bytes, c10::Device device);
  void add_view(int64_t base, at::ScalarType dtype, int64_t offset, Indices shape, Indices strides);
  void add_call(std::string name, std::string overload, std::vector<std::string> names, c10::IValue values,
                Indices results);
  void add_release(Indices bases);
  void set_ends(int64_t given, Indices pooled, Indices returned);

  std::vector<at::Tensor> replay(std::vector<at::Tensor> given);
  int64_t failed_step() const { return failed_step_; }

 private:
  struct Base {
    int64_t bytes;
    c10::Device device;
    Indices views;
    at::Tensor tensor;  // undefined while unbound
    c10::Storage nowhere;
  };
  struct View {
    at::Tensor tensor;
    int64_t base, offset;
  };
  struct Step {
    std::optional<c10::OperatorHandle> op;
    torch::jit::Stack arguments;
    Indices results;   // for each tensor that the op returns, the view that it becomes, or -1
    Indices released;  // bases
  };

  c10::IValue argument(const c10::IValue& value, const c10::TypePtr& type) const;
  void open(std::vector<at::Tensor> given);
  void run(const Step& step, torch::jit::Stack& stack);
  std::vector<at::Tensor> close();
  void bind(Base& base, at::Tensor tensor);
  void adopt(const View& view, at::Tensor result);
  void release(Base& base);

  c10::intrusive_ptr<Pool> pool_;
  std::vector<Base> bases_;
  std::vector<View> views_;
  std::vector<Step> steps_;
  size_t given_ = 0;
  Indices pooled_, returned_;
  int64_t failed_step_ = -1;
};

}  // namespace torchdag
