// Random numbers: a CPU generator in disguise. As on a GPU, a seed gives other numbers than it does on the CPU.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "streams.h"

namespace emulator {

struct Generator final : c10::GeneratorImpl {
  at::Generator on_host = at::detail::createCPUGenerator(~c10::default_rng_seed_val);

  Generator() : GeneratorImpl(kDevice, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { on_host.set_current_seed(~seed); }
  uint64_t current_seed() const override { return ~on_host.current_seed(); }
  uint64_t seed() override { return ~on_host.seed(); }
  void set_offset(uint64_t offset) override { on_host.set_offset(offset); }
  uint64_t get_offset() const override { return on_host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { on_host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return on_host.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator;
    copy->on_host = on_host.clone();
    return copy;
  }
};

const at::Generator& default_generator = *new at::Generator(at::make_generator<Generator>());

}  // namespace emulator
