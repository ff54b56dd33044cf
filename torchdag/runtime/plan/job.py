"""A job: the ops that a request comes to, and what becomes of their values.

An op that has to see values before anything later can be planned, such as a data layer, cuts a job into stages. Each
stage is a plan of its own, and the op runs in Python between two of them.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from torchdag.dense import plain_tensors
from torchdag.graph.cut import Cut
from torchdag.graph.graph import Graph
from torchdag.runtime import refs
from torchdag.runtime.ops.op import Op, Setting, unwritten
from torchdag.runtime.params import Stored
from torchdag.runtime.refs import Ref
from torchdag.runtime.results import Carried, Kept, Result
from torchdag.runtime.state import ScopeState, resolve_device
from torchdag.runtime.trace.blame import blaming
from torchdag.runtime.trace.ir import Origin

# While this is set, each run adds its instructions' origins and its player's timings.
timings: ContextVar[list[tuple[Sequence[Origin], list[int]]] | None] = ContextVar("timings", default=None)


class Inputs(NamedTuple):
    """What a request's runs are given, with placeholders for the tensors. Comparing their sizes leaves a guard."""

    graph: Graph
    feeds: Mapping[str, Tensor]
    carried: Mapping[Ref, Any]
    earlier: Kept | None
    stored: Stored


class Request(Protocol):
    """What a caller wants done. It must be hashable, and equal requests must make the same job of the same inputs."""

    def __hash__(self) -> int: ...

    def job(self, inputs: Inputs) -> Job:
        """Check the inputs and list the ops. The engine asks only when it has no plan yet."""


class Job(NamedTuple):
    ops: Sequence[Op]
    fed: Sequence[Ref] = ()  # what each of the feeds stands for, in their order
    returns: Mapping[str, Ref] = {}  # by the caller's names
    keep: Collection[Ref] = ()  # those of these that exist stay in the Result
    leaves: Literal["nothing", "blobs", "diffs"] = "nothing"  # what the scope shows of the Result
    cut: Cut | None = None  # these two go into the Result's `Kept`
    aliases: Mapping[str, str] = {}
    own_dtypes: Collection[Ref] = ()  # what is returned in the dtype that it has, and not in the scope's
    # When a bad value on a GPU, such as a label, raises: at its check, which waits; after the run, which waits once; or
    # in a later call. The last two let a plan go on with a good value in its place, and stop only updates.
    reports: Literal["at_once", "after_run", "later"] = "at_once"

    def first_stage(self) -> tuple[Job, Stage | None]:
        """The ops before the first one that runs between plans, and the rest if there is any."""
        for index, op in enumerate(self.ops):
            if op.between_plans:
                needed = [ref for ref in unwritten(self.ops[index:]) if not ref.is_stored and ref not in refs.AMBIENT]
                keep = {*self.keep, *self.returns.values(), *needed}
                rest = self._replace(ops=self.ops[index + 1 :], fed=())
                first = Job(self.ops[:index], self.fed, keep=keep, leaves=self.leaves)
                if self.reports != "at_once":  # the op in Python must not get the results of a bad batch
                    first = first._replace(reports="after_run")
                return first, Stage(op, rest)
        return self, None


@dataclass(frozen=True, eq=False)
class Stage:
    """The request for the rest of a job. It carries what `op` writes, and its earlier run is the stage before."""

    op: Op
    rest: Job

    def job(self, inputs: Inputs) -> Job:
        return self.rest

    def run_python(
        self, scope: ScopeState, stored: Stored, earlier: Result, random_key: Callable[[], Tensor]
    ) -> Carried:
        def read(ref: Ref) -> Any:
            if ref in refs.AMBIENT:
                return random_key() if ref == refs.RANDOM_KEY else None
            return stored.for_user(ref) if ref.is_stored else earlier.value(ref)

        op, start = self.op, time.monotonic_ns()
        assert op.between_plans is not None
        with blaming(op), plain_tensors():
            setting = Setting(resolve_device(op.device) if op.device else scope.device, scope.dtype, stored.frozen)
            written = op.between_plans(scope, earlier, setting, [*map(read, (*op.reads, *op.updates))])
        if (timed := timings.get()) is not None:
            timed.append(([op], [0, 0, start, time.monotonic_ns()]))
        return written
