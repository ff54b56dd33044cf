"""explain: print what nets become on their way to being replayed."""

from collections.abc import Callable
from typing import Any

from torchdag.errors import RunError, suggest
from torchdag.runtime.ops.op import format_ops
from torchdag.runtime.passes import TRACE_PASSES
from torchdag.runtime.plan.plan import plan_listener
from torchdag.runtime.plan.shapes import Passed
from torchdag.runtime.replay.printer import format_tape
from torchdag.runtime.replay.tape import Tape, with_sizes
from torchdag.runtime.trace.ir import Trace
from torchdag.runtime.trace.printer import format_trace
from torchdag.runtime.trace.sizes import assumptions
from torchdag.runtime.trace.substitute import Substitution
from torchdag.runtime.trace.verifier import verify_trace

_PASS_IS_OFF = "This pass did not run: the net disables it or one that it needs, or this machine lacks its kernels."


def explain(call: Callable[[], object], *stages: str) -> str:
    """Make a call such as `lambda: net.predict(scope, feeds)`, and give each plan that it used as text.

    `stages` are "ops", "recorded", the name of a pass, "optimized" (the default), "tape" and "shapes".
    """
    if not callable(call):
        raise RunError("explain takes a function with no arguments, such as lambda: net.predict(scope, feeds).")
    known = ["ops", "recorded", *(function.__name__ for function in TRACE_PASSES), "optimized", "tape", "shapes"]
    for stage in stages:
        if stage not in known:
            raise RunError(f'There is no stage "{stage}"; there are {", ".join(known)}.{suggest(stage, known)}')
    wanted = stages or ("optimized",)
    sections: list[str] = []
    awaited: list[str] = []  # the wanted stages that the latest plan has not been through
    plans = 0

    def listen(stage: str, what: Any) -> None:
        nonlocal plans
        if stage == "ops":
            plans += 1
            awaited[:] = [name for name in known if name in wanted]
        if stage in awaited:
            awaited.remove(stage)
            sections.append(f"plan {plans}, {stage}:\n{_format(what)}")
        if stage == "shapes":  # the last stage, so the others will not come
            sections.extend(f"plan {plans}, {name}:\n{_PASS_IS_OFF}" for name in awaited)

    token = plan_listener.set(listen)
    try:
        call()
    finally:
        plan_listener.reset(token)
    return "\n\n".join(sections) if plans else "The call ran no net."


def _format(what: Any) -> str:
    """Traces and tapes are shown with the sizes of this call."""
    if isinstance(what, Trace):
        trace = Substitution(assumptions().value).trace(what)
        return "\n".join([format_trace(trace), *(f"FAULT: {fault}" for fault in verify_trace(trace))])
    if isinstance(what, Passed):
        shapes = {name: map(assumptions().simplified, view.shape) for name, view in what.feeds.items()}
        return "\n".join(f"{name}: {tuple(shape)}" for name, shape in shapes.items())
    return format_tape(with_sizes(what, assumptions())) if isinstance(what, Tape) else format_ops(what)
