"""torch's own samples of its operators, against autograd.

Those in required_operators.txt must agree. Any other must agree or be refused. Each gets a few of its samples, or all
of them if TORCHDAG_EXAMPLES is set.
"""

import itertools
import os
import random
import re
from pathlib import Path

import pytest
import torch
from against_autograd import assert_agrees
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import torchdag as td

pytestmark = pytest.mark.filterwarnings("ignore")  # torch warns of many of its own samples

REQUIRED = set((Path(__file__).parent / "required_operators.txt").read_text().split())
RANDOM = "dropout|^normal|bernoulli|rrelu|fractional|lowrank|multi_head|scaled_dot"
# Sparse and strided samples cannot be fed, and the inner batch norms write into their arguments without saying so.
LEFT_OUT = re.compile(f"{RANDOM}|sparse|as_strided|_batch_norm")
OPERATORS = {
    op.full_name: op
    for op in op_db
    if op.supports_autograd and torch.float64 in op.supported_dtypes("cpu") and not LEFT_OUT.search(op.name)
}


def as_function(op, sample):
    """The call as a function of those tensors that need gradients, and these tensors."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.requires_grad]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = tree_unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)], structure)
        results = tree_leaves(op.op(first, *args, **kwargs))
        return tuple(result for result in results if torch.is_tensor(result) and result.is_floating_point())

    return function, [leaves[place] for place in places]


def is_differentiable(function, inputs):
    results = function(*inputs)
    return results and all(result.requires_grad and result.layout == torch.strided for result in results)


def calls_of(name):
    op = OPERATORS[name]
    samples = op.sample_inputs("cpu", torch.float64, requires_grad=True)
    if not os.environ.get("TORCHDAG_EXAMPLES"):
        first = list(itertools.islice(samples, 24))
        samples = random.Random(name).sample(first, min(len(first), 2 if name in REQUIRED else 1))
    calls = [as_function(op, sample) for sample in samples]
    return [call for call in calls if is_differentiable(*call)]


def check(function, inputs):
    net, scope = td.from_torch(function, *(tensor.detach() for tensor in inputs))
    tolerances = {"rtol": 1e-7, "atol": 1e-8} if all(it.dtype == torch.float64 for it in function(*inputs)) else {}
    assert_agrees(net, scope, function, inputs, check_dtype=False, **tolerances)


@pytest.mark.parametrize("name", sorted(REQUIRED))
def test_a_required_operator_agrees(name):
    torch.manual_seed(0)
    calls = calls_of(name)
    assert calls
    for call in calls:
        check(*call)


@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - REQUIRED))
def test_any_other_operator_agrees_or_is_refused(name):
    torch.manual_seed(0)
    for call in calls_of(name):
        try:
            check(*call)
        except td.Error as refusal:
            assert Path(__file__).name in str(refusal), "a refusal names the user's file"
