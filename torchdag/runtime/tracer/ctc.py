"""The CTC loss and its gradient as one op, since the size of what ATen keeps between the two depends on values."""

import torch
from torch import Tensor

from torchdag.runtime.trace.rules.table import SHAPE_RULES, new_result
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.tracer.gradients.table import RULES, Rule


def _ctc(
    log_chances: Tensor, text: Tensor, frames: Tensor, letters: Tensor, blank: int, zero_infinity: bool
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and that loss's gradient."""
    given = log_chances, text, frames.tolist(), letters.tolist()
    losses, alphas = aten._ctc_loss(*given, blank, zero_infinity)  # noqa: SLF001  # ATen's own name
    gradient = aten._ctc_loss_backward(torch.ones_like(losses), *given, losses, alphas, blank, zero_infinity)  # noqa: SLF001
    return losses.masked_fill(losses == torch.inf, 0) if zero_infinity else losses, gradient


_library = torch.library.Library("torchdag", "FRAGMENT")
_library.define(
    "ctc(Tensor log_chances, Tensor text, Tensor frames, Tensor letters, int blank, bool zero_infinity)"
    " -> (Tensor, Tensor)"
)
_library.impl("ctc", _ctc, "CompositeExplicitAutograd")
_library.impl("ctc", torch.library.fallthrough_kernel, "Autograd")
CTC = torch.ops.torchdag.ctc.default

SHAPE_RULES[CTC] = lambda op, chances, *_: [new_result(chances.shape[1:2], chances), new_result(chances.shape, chances)]
RULES[CTC] = dict.fromkeys(("text", "frames", "letters"))
RULES[CTC]["log_chances"] = Rule(["log_chances"], lambda diff, out1: out1 * diff.unsqueeze(1))
