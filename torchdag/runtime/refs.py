"""References to the values that ops read and write. Each has a kind, so no blob's name can be taken for another."""

from typing import Any, NamedTuple

from torchdag.graph.parameters import Slot


class Ref(NamedTuple):
    """A reference prints as a Program's user writes it: `fc`, `diff(fc)`, `param(fc, 0)`."""

    kind: str
    subject: Any = ""  # a value of the graph, a layer's name, a parameter's slot, or another reference

    def __str__(self) -> str:
        if self.kind == "blob":
            return self.subject
        if self.kind == "param_diff":
            return f"diff({param(self.subject)})"
        parts = self.subject if type(self.subject) is tuple else [self.subject]
        return f"{self.kind}({', '.join(map(str, parts))})"

    @property
    def is_stored(self) -> bool:
        """Whether the value outlasts runs, in a scope or a solver."""
        return self.kind in ("param", "param_diff", "master", "history", "rate", "iteration", "gradient_norm")


LOSS = Ref("loss")
RANDOM_KEY = Ref("random_key")
SESSION = Ref("session")  # where layers that run in Python keep what they save
LOG = Ref("log")  # where debug_info collects magnitudes
ERROR_RECORD, ERROR_NOTICE = ERROR_FLAG = Ref("error_record"), Ref("error_notice")  # the parts of the scope's flag
AMBIENT = (RANDOM_KEY, SESSION, LOG, *ERROR_FLAG)  # the engine provides these for each run
RATE = Ref("rate")  # a tensor, since a number would freeze into the plan
ITERATION = Ref("iteration")
GRADIENT_NORM = Ref("gradient_norm")


def blob(value: str) -> Ref:
    return Ref("blob", value)


def diff(value: str) -> Ref:
    return Ref("diff", value)


def given(value: str) -> Ref:
    """The diff that a caller gives to a value."""
    return Ref("given", value)


def fed(ref: Ref) -> Ref:
    """A caller's tensor as it comes, before it has the scope's device and dtype."""
    return Ref("fed", ref)


def saved(layer: str) -> Ref:
    return Ref("saved", layer)


def param(slot: Slot) -> Ref:
    return Ref("param", slot)


def param_diff(slot: Slot) -> Ref:
    return Ref("param_diff", slot)


def master(slot: Slot) -> Ref:
    """The float32 values of a parameter in a half type, which updates go to."""
    return Ref("master", slot)


def history(slot: Slot, index: int) -> Ref:
    """One of the tensors that an optimizer keeps for a parameter."""
    return Ref("history", (*slot, index))
