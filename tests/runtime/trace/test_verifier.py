"""The verifier, on traces with one fault each. conftest.py runs it on every real trace after every pass."""

import pytest
import torch

import torchdag as td
from torchdag.runtime.trace.ir import NO_ORIGIN, Call, Clock, Loop, Trace
from torchdag.runtime.trace.verifier import verify_trace
from torchdag.runtime.trace.views import new_view


def vector(**changes):
    return new_view((4,), torch.float32, torch.device("cpu"))._replace(**changes)


def relu(source, target):
    return Call(torch.ops.aten.relu.default, {"self": source}, (target,), NO_ORIGIN)


X, H, Y = vector(), vector(), vector()
X.buffer.given = True
CLOCK = Clock(2)
FAULTS = {
    "nothing has written": {"calls": [relu(H, Y), relu(X, H)]},
    "ends at byte 20 of a buffer of 16": {"calls": [relu(X._replace(offset=1), Y)]},
    "ends at byte 32 of a buffer of 16": {"calls": [Loop(CLOCK, False, [relu(X._replace(moves=((CLOCK, 4),)), Y)])]},
    "a loop that it is not in": {"calls": [relu(X._replace(shape=(2,), moves=((CLOCK, 2),)), Y)]},
    "has no frames": {"calls": [Loop(Clock(0), False, [relu(X, Y)])]},
    "the strides (-1,)": {"calls": [relu(X._replace(strides=(-1,)), Y)]},
    "do not fit its schema": {"calls": [Call(torch.ops.aten.relu.default, {"input": X}, (Y,), NO_ORIGIN)]},
    "a new result in a given buffer": {"calls": [relu(X, Y), relu(Y, X)]},
    "not among what a run is given": {"given": []},
    "The kept h": {"kept": {"h": H}},
    "a contiguous buffer to itself": {"kept": {"y": Y}},
}


def trace_with(**changes):
    return Trace(**{"calls": [relu(X, Y)], "given": [X.buffer], "returned": [Y]} | changes)


def test_a_sound_trace_has_no_fault():
    assert verify_trace(trace_with()) == []


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_is_named(words):
    (fault,) = verify_trace(trace_with(**FAULTS[words]))
    assert words in fault


class AddsGarbage(td.Layer):
    replayable = True

    def forward(self, ctx, bottom):
        return bottom + torch.empty_like(bottom)


@pytest.mark.unverified
def test_explain_shows_a_fault():
    b = td.Builder()
    b.add(AddsGarbage(), b.input("x", (2,)), name="y")
    text = td.explain(lambda: b.build().predict(td.Scope(), {"x": torch.ones(2)}), "recorded")
    assert 'FAULT: Forward of "y" (AddsGarbage): aten.add.Tensor reads a view that nothing has written.' in text
