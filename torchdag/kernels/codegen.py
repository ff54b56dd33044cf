"""Writes a fused element-wise program as the source of a CUDA kernel, which csrc/nvrtc/launch.cpp launches.

The kernel is straight-line code with a variable for each value. Its sizes, strides and constants are arguments, so one
kernel serves all shapes.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache
from textwrap import indent
from typing import NamedTuple

from torchdag.kernels.folders import SOURCE_FOLDER
from torchdag.kernels.formulas import FORMULAS, instructions

THREADS = 256  # as in launch.cpp
MOST_ARGUMENT_BYTES = 4096
LOADS_IN_FLIGHT = 8  # for each thread. A kernel with few inputs needs several elements' loads to keep memory busy

# NVRTC has no standard library, only these functions of C's.
_PRELUDE = """\
#ifdef __CUDACC_RTC__
typedef short int16_t;
typedef int int32_t;
typedef unsigned uint32_t;
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
namespace std { using ::copysign; using ::erf; using ::exp; using ::expm1; using ::fabs; using ::log1p; using ::sqrt;
                using ::tanh; }
#else
#include <cmath>
#include <cstdint>
#include <cstring>
#endif
#define TORCHDAG_FORMULA __device__ __forceinline__
"""

_KERNEL = """
using namespace torchdag;
typedef {number} T;
typedef {index} Index;

#define TORCHDAG_DEFINE(name, value) TORCHDAG_FORMULA T do_##name(T a, T b, T c) {{ return value; }}
TORCHDAG_FORMULAS(TORCHDAG_DEFINE)

struct Arguments {{
  void* data[{operands}];
  long long size, shape[{axes}], strides[{operands}][{axes}];
{constants}}};

// Where an element lies in each tensor.
struct Position {{
  Index at[{axes}];

  TORCHDAG_FORMULA Position(const Arguments& arguments, Index element) {{
#pragma unroll
    for (int axis = {axes} - 1; axis > 0; --axis) {{
      at[axis] = element % Index(arguments.shape[axis]);
      element /= Index(arguments.shape[axis]);
    }}
    at[0] = element;
  }}

  template <int kOperand, typename Element>
  TORCHDAG_FORMULA Element& in(const Arguments& arguments) const {{
    Index offset = 0;
#pragma unroll
    for (int axis = 0; axis < {axes}; ++axis) offset += at[axis] * Index(arguments.strides[kOperand][axis]);
    return static_cast<Element*>(arguments.data[kOperand])[offset];
  }}
}};

// The 1 lets the compiler take more registers. Left alone, it would rather spill them to run more blocks at once.
extern "C" __global__ void __launch_bounds__({threads}, 1) fused(const Arguments arguments) {{
  const Index size = arguments.size, threads = Index(gridDim.x) * {threads};
  for (Index first = Index(blockIdx.x) * {threads} + threadIdx.x; first < size; first += {items} * threads) {{
    // An output may lie where an input does, so all loads come before any store.
    T inputs[{items}][{inputs}];
#pragma unroll
    for (int item = 0; item < {items}; ++item) {{
      if (first + item * threads >= size) continue;
      const Position position(arguments, first + item * threads);
{loads}
    }}
#pragma unroll
    for (int item = 0; item < {items}; ++item) {{
      if (first + item * threads >= size) continue;
      const Position position(arguments, first + item * threads);
{body}
    }}
  }}
}}
"""


class Form(NamedTuple):
    """All that a kernel's source depends on."""

    is_double: bool
    is_huge: bool  # offsets need more than 31 bits
    axes: int
    inputs: int
    constants: int
    are_bool: tuple[bool, ...]  # for the inputs and then the outputs
    code: tuple[int, ...]

    @classmethod
    def from_numbers(cls, numbers: Sequence[int]) -> Form:
        """From the list that launch.cpp makes."""
        is_double, is_huge, axes, inputs, constants, operands, *rest = numbers
        are_bool = tuple(map(bool, rest[:operands]))
        return cls(bool(is_double), bool(is_huge), axes, inputs, constants, are_bool, tuple(rest[operands:]))

    def fits(self) -> bool:
        """Whether a launch can carry its arguments."""
        words = len(self.are_bool) * (1 + self.axes) + 1 + self.axes + self.constants
        return 8 * words <= MOST_ARGUMENT_BYTES


def kernel_source(form: Form) -> str:
    elements = ["bool" if is_bool else "T" for is_bool in form.are_bool]
    loads = [f"inputs[item][{slot}] = position.in<{slot}, {elements[slot]}>(arguments);" for slot in range(form.inputs)]
    kernel = _KERNEL.format(
        number="double" if form.is_double else "float",
        index="unsigned long long" if form.is_huge else "unsigned",
        threads=THREADS,
        axes=form.axes,
        operands=len(elements),
        inputs=max(form.inputs, 1),
        items=min(max(LOADS_IN_FLIGHT // max(form.inputs, 1), 1), 4),
        constants="".join(f"  alignas(8) T constant{index};\n" for index in range(form.constants)),
        loads=indent("\n".join(loads), " " * 6),
        body=indent("\n".join(_statements(form, elements)), " " * 6),
    )
    return _PRELUDE + _formulas() + kernel


def _statements(form: Form, elements: list[str]) -> Iterator[str]:
    """One element's arithmetic, and then its stores."""
    operands, names = len(elements), list(FORMULAS)
    values = {slot: f"inputs[item][{slot}]" for slot in range(form.inputs)}  # what each slot holds by now
    values |= {operands + index: f"arguments.constant{index}" for index in range(form.constants)}
    for step, (formula, result, *arguments) in enumerate(instructions(form.code)):
        yield f"const T value{step} = do_{names[formula]}({', '.join(values[slot] for slot in arguments)});"
        values[result] = f"value{step}"
    for slot in range(form.inputs, operands):
        yield f"position.in<{slot}, {elements[slot]}>(arguments) = {values[slot]};"


@cache
def _formulas() -> str:
    """The header that the CPU's kernel uses, less the lines that the prelude stands for."""
    header = (SOURCE_FOLDER / "common" / "formulas.h").read_text("utf-8")
    return re.sub(r"^#(pragma once|include) ?.*\n", "", header, flags=re.MULTILINE)
