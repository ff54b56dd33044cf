"""Random nets at several shapes in shuffled order: against autograd, and bit for bit against a net that is new."""

import random
from unittest import mock

import pytest
import torch
from hypothesis import given

import torchdag as td

from .budget import examples
from .growing import grown, grown_for_images, recipes
from .reference import assert_agrees
from .shadows import checking_plans
from .trials import make_calls, random_net

# Both sides of each size at which a pass or a kernel changes its way: 4 rows, 8 and 16 lanes, 32 frames.
BATCHES = [(3, 4), (7, 8, 9), (16, 17), (31, 32, 33), (64, 65, 66)]
SIDES = [1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 33]


def outcome(growth, net, scope, seed, **sizes):
    """What `make_calls` gives, or the error if the net does not take these sizes."""
    try:
        return make_calls(growth, net, scope, random.Random(seed), torch.Generator().manual_seed(seed), **sizes)
    except td.Error as error:
        return str(error), None


def try_shapes(grow, recipe, dtype, shapes):
    growth = grow(recipe)
    net, scope = random_net(growth), td.Scope(dtype=dtype)
    random.Random(recipe.seed).shuffle(shapes)
    for sizes in [*shapes, shapes[0]]:
        actual, expect = outcome(growth, net, scope, recipe.seed, **sizes)
        fresh, _ = outcome(growth, random_net(grow(recipe)), td.Scope(dtype=dtype), recipe.seed, **sizes)
        if expect is None:
            assert actual == fresh
            assert "plane" in sizes, actual
            continue
        torch.testing.assert_close(actual, fresh, rtol=0, atol=0)
        assert_agrees(actual, expect, dtype)


def try_batches(recipe, dtype):
    rng = random.Random(recipe.seed)
    batches = [0, 1, 2, *rng.choice(BATCHES), rng.choice(rng.choice(BATCHES))]
    try_shapes(lambda recipe: grown(recipe, by_rows=True), recipe, dtype, [{"batch": it} for it in batches])


def try_images(recipe, dtype):
    rng = random.Random(recipe.seed)
    planes = [(12, 13), (13, 12), (1, 1), *((rng.choice(SIDES), rng.choice(SIDES)) for _ in range(3))]
    shapes = [{"batch": rng.choice([1, 2, 2, 3, 4, 6]), "plane": plane} for plane in planes]
    try_shapes(grown_for_images, recipe, dtype, [*shapes, {"batch": 0, "plane": (12, 13)}])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("trial", [try_batches, try_images])
def test_a_call_does_not_depend_on_the_shapes_before_it(trial, dtype, request):
    @examples(6 if dtype is torch.float32 else 3)
    @given(recipes(request.node.name, most=6))
    def check(recipe):
        trial(recipe, dtype)

    check()


def test_loops_take_other_lengths():
    @examples(2)
    @given(recipes("lengths", most=1, ends_in_loop=True))
    def check(recipe):
        try_batches(recipe, torch.float32)

    check()


def test_products_may_change_hands_between_our_kernel_and_torch():
    @examples(3)
    @given(recipes("products", most=6))
    def check(recipe):
        with mock.patch.multiple("torchdag.runtime.passes.gemm", LARGE=600, _has_tuned_blas=lambda: True):
            try_batches(recipe, torch.float32)

    check()


@pytest.mark.parametrize("trial", [try_batches, try_images])
def test_live_values_overlap_in_no_shape(trial):
    @examples(2)
    @given(recipes("overlap", most=4))
    def check(recipe):
        with checking_plans() as tapes:
            trial(recipe, torch.float32)
        assert len(tapes) > 20

    check()
