"""Values, gradients and a solver's step of random nets, under random executors and optimisations."""

import pytest
import torch
from hypothesis import event, given

from .budget import examples
from .growing import recipes
from .trials import try_net


@pytest.mark.parametrize("optimizations", ["all", "none", "some"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_a_random_net_equals_autograd(dtype, optimizations, request):
    @examples(30 if optimizations == "all" else 12)
    @given(recipes(request.node.name))
    def check(recipe):
        _, is_sensitive = try_net(recipe, dtype, optimizations=optimizations)
        event(f"sensitive to rounding: {is_sensitive}")

    check()
