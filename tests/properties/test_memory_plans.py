"""No two live values overlap, and no two tasks that may run at once touch what one of them writes."""

from unittest import mock

import pytest
import torch
from hypothesis import given

from torchdag.runtime.plan import assemble as assembly

from .budget import examples
from .growing import Recipe, recipes
from .shadows import checking_plans
from .trials import try_net


@pytest.mark.parametrize("executor", ["simple", "dag"])
@pytest.mark.parametrize("ends_in_loop", [False, True])
def test_live_values_never_overlap(executor, ends_in_loop):
    @examples(7)
    @given(recipes(executor, 3 if ends_in_loop else 12, ends_in_loop))
    def check(recipe):
        with checking_plans() as tapes:
            try_net(recipe, torch.float32, executor=executor)
        assert len(tapes) >= 4

    check()


def short_lives(items, lasting, lives=assembly._lives):
    return {
        buffer: life._replace(last=max(life.first, life.last - 1)) for buffer, life in lives(items, lasting).items()
    }


def without_waiting(tasks):
    return [[] for _ in tasks]


@pytest.mark.parametrize(
    ("executor", "part", "fault", "complaint"),
    [("simple", "_lives", short_lives, "overlap"), ("dag", "dependencies", without_waiting, "may run at once")],
)
def test_the_check_sees_a_faulty_plan(executor, part, fault, complaint):
    with mock.patch.object(assembly, part, fault), checking_plans(), pytest.raises(AssertionError, match=complaint):
        try_net(Recipe(1, list(range(10))), torch.float64, executor=executor, optimizations="all")
