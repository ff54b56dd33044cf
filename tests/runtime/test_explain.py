"""td.explain, for each way to run a net. The docs hold whole printouts."""

import pytest
import torch
from nets import batch, ready, residual_net
from torch.testing import assert_close

import torchdag as td


def test_it_shows_each_plan_once_though_it_was_made_before():
    net = residual_net()
    scope = ready(net)

    def twice():
        for _ in range(2):
            net.forward(scope, batch())
            net.backward(scope)

    twice()
    titles = [line for line in td.explain(twice, "ops", "tape").splitlines() if line.startswith("plan")]
    assert titles == ["plan 1, ops:", "plan 1, tape:", "plan 2, ops:", "plan 2, tape:"]


def test_it_makes_the_call_and_changes_no_bit():
    net = residual_net()
    explained, plain = (td.Solver(net, ready(net), td.SGD(lr=0.1, momentum=0.9)) for _ in range(2))
    assert "update(rule=SGD" in td.explain(lambda: explained.step(batch()))
    plain.step(batch())
    assert_close(explained.step(batch()), plain.step(batch()), rtol=0, atol=0)


def test_it_sees_into_loops_programs_and_modules():
    cell = td.cells.gru(3, 4, batch=2)
    net, x = td.unroll(cell, td.cells.states(cell), ["h"]), torch.ones(5, 2, 3)
    module = td.as_module(net, scope := td.Scope())
    for stage in "recorded", "optimized", "tape":
        assert "for each of 5 frames, backwards:" in td.explain(lambda: module(x).sum().backward(), stage)
        assert "for each of 5 frames:" in td.explain(lambda: td.Program(net).run(scope, {"x": x}), stage)


@pytest.mark.parametrize(
    ("arguments", "words"), [((print, "optimised"), '"optimized"'), ((residual_net(),), "function")]
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(td.Error, match=words):
        td.explain(*arguments)


def test_it_says_why_there_is_nothing_to_show():
    net = residual_net().with_state(disable=["fold_sums"])
    scope = ready(net)
    shown, missing = td.explain(lambda: net.predict(scope, batch()), "drop_dead_calls", "fold_sums").split("\n\n")
    assert shown.startswith("plan 1, drop_dead_calls:\nforward")
    assert missing.startswith("plan 1, fold_sums:\nThis pass did not run: the net disables it")
    assert td.explain(lambda: None) == "The call ran no net."
