// A fused element-wise program as one kernel argument, which may take 4 KB. torchdag/kernels/formulas.py has its limits.
#pragma once

#include "../common/formulas.h"

namespace torchdag::cuda {

struct FusedProgram {
  static constexpr int kMostAxes = 5, kMostOperands = 40, kMostConstants = 48, kMostInstructions = 192, kMostSlots = 128;

  struct Operand {
    void* data;
    int64_t strides[kMostAxes];
    bool is_bool;
  };

  Operand operands[kMostOperands];
  double constants[kMostConstants];
  uint8_t code[kMostInstructions * kInstructionSize];
  int64_t shape[kMostAxes], size;
  int axes, inputs, operand_count, constant_count, code_size;
};
static_assert(sizeof(FusedProgram) <= 4096);

// All threads take the same branches, so interpreting costs no divergence.
template <typename T>
TORCHDAG_FORMULA void run_element(const FusedProgram& program, int64_t element) {
  int64_t position[FusedProgram::kMostAxes];
  for (int axis = program.axes - 1; axis >= 0; element /= program.shape[axis--]) {
    position[axis] = element % program.shape[axis];
  }
  const auto offset = [&](const FusedProgram::Operand& it) {
    int64_t sum = 0;
    for (int axis = 0; axis < program.axes; ++axis) sum += position[axis] * it.strides[axis];
    return sum;
  };

  T slots[FusedProgram::kMostSlots];
  for (int slot = 0; slot < program.inputs; ++slot) {
    const auto& it = program.operands[slot];
    slots[slot] = it.is_bool ? T(static_cast<bool*>(it.data)[offset(it)]) : static_cast<T*>(it.data)[offset(it)];
  }
  for (int index = 0; index < program.constant_count; ++index) {
    slots[program.operand_count + index] = T(program.constants[index]);
  }
  for (int step = 0; step < program.code_size; step += kInstructionSize) {
    const T a = slots[program.code[step + 2]], b = slots[program.code[step + 3]], c = slots[program.code[step + 4]];
    switch (program.code[step]) {
#define TORCHDAG_CASE(name, value) \
  case k_##name: slots[program.code[step + 1]] = value; break;
      TORCHDAG_FORMULAS(TORCHDAG_CASE)
#undef TORCHDAG_CASE
    }
  }
  for (int slot = program.inputs; slot < program.operand_count; ++slot) {
    const auto& it = program.operands[slot];
    if (it.is_bool) static_cast<bool*>(it.data)[offset(it)] = slots[slot] != 0;
    else static_cast<T*>(it.data)[offset(it)] = slots[slot];
  }
}

}  // namespace torchdag::cuda
