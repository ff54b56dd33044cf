"""Check a memory plan by playing its tape on shadow memory, where each byte knows the value that it holds.

A tape names places and no values. So the trace is assembled a second time, with all values far apart, and a view's
place on that tape tells which value it means on the real one.
"""

import itertools
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from torchdag.runtime.plan.assemble import Assembly
from torchdag.runtime.plan.bound import BoundPlan
from torchdag.runtime.replay.tape import Release, Repeat, with_sizes
from torchdag.runtime.trace.ir import View, views_in
from torchdag.runtime.trace.placeholders import map_numbers
from torchdag.runtime.trace.schemas import overwritten_arguments, written_arguments

APART, NOTHING = 1 << 40, -1


@contextmanager
def checking_plans():
    """Checks each plan that is made meanwhile, for each shape that it serves, and lists those tapes."""
    tapes, assemblies = [], {}

    def far_apart(buffers, **_):
        return {buffer: index * APART for index, buffer in enumerate(buffers)}, 0

    def assemble(trace, **options):
        real = Assembly(trace, **options)
        with mock.patch("torchdag.runtime.plan.assemble.place", far_apart):
            apart = Assembly(trace, reuse_memory=False, concurrent=False)
        assemblies[id(real.tape)] = real, apart, options["concurrent"]
        return real

    def bind(plan, sizes, *rest):
        real, apart, concurrent = assemblies[id(plan.schedule.tape)]
        real, apart = for_one_shape(real, sizes), for_one_shape(apart, sizes)
        Shadow(real.tape).check(real, apart, concurrent)
        tapes.append(real.tape)
        return BoundPlan(plan, sizes, *rest)

    with (
        mock.patch("torchdag.runtime.plan.plan.Assembly", assemble),
        mock.patch("torchdag.runtime.engine.BoundPlan", bind),
    ):
        yield tapes


def for_one_shape(assembly, sizes):
    kept = map_numbers(sizes.value, assembly.kept)
    return SimpleNamespace(tape=with_sizes(assembly.tape, sizes), kept=kept, after=assembly.after)


class Shadow:
    def __init__(self, tape):
        self.tape = tape
        self.bases = [np.full(size, NOTHING, np.int32) for size, _ in tape.bases]
        for base in self.bases[: tape.given]:
            base.fill(0)
        self.born = {(base, 0) for base in range(tape.given)}  # the values that have been written
        self.touched = defaultdict(dict)  # by base: the bytes that each task reads or writes through each view

    def check(self, real, apart, concurrent):
        for self.task, steps in enumerate(zip(real.tape.tasks, apart.tape.tasks, strict=True)):
            self.play(*steps, {})
        count = len({view.buffer for value in real.kept.values() for view in views_in(value)})
        holders = self.tape.returned[len(self.tape.returned) - count :]  # the bases of what is kept come last
        for name, value in real.kept.items():
            for view, twin in zip(views_in(value), views_in(apart.kept[name]), strict=True):
                assert self.holds(view._replace(buffer=holders[view.buffer]), twin, {}), f"{name} does not last"
        if concurrent:
            self.check_races(real.after)

    def play(self, step, twin, frames):
        if isinstance(step, Repeat) and step.side_by_side:
            self.check_apart(*step.body)
        if isinstance(step, Repeat):
            for frame in range(step.clock.count)[:: -1 if step.reverse else 1]:
                for steps in zip(step.body, twin.body, strict=True):
                    self.play(*steps, frames | {step.clock: frame})
        elif isinstance(step, Release):
            for base in step.bases:
                self.bases[base].fill(NOTHING)
                self.touched[base][self.task, None, True] = self.bases[base]
        else:
            pairs = {
                name: [*zip(views_in(it), views_in(twin.args[name]), strict=True)] for name, it in step.args.items()
            }
            reads = [pair for name in pairs if name not in overwritten_arguments(step.op) for pair in pairs[name]]
            written = written_arguments(step.op) if step.updated else ()  # a batch norm writes only in training
            writes = [pair for name in written for pair in pairs.get(name, ())]
            writes += zip(views_in(step.results), views_in(twin.results), strict=True)
            # Some kernels take a tensor that nothing writes, for its shape alone.
            reads = [(view, other) for view, other in reads if (view.buffer, value_of(other)) in self.born]
            self.born.update((view.buffer, value_of(other)) for view, other in writes)
            assert all(self.holds(*pair, frames) for pair in reads), f"{step.op} reads what is not there"
            for view, other in writes:
                self.bytes_of(view, frames)[...] = value_of(other)
            assert all(self.holds(*pair, frames) for pair in reads + writes), f"the values of {step.op} overlap"
            if not any(frames.values()):
                for is_write, group in ((False, reads), (True, writes)):
                    for view, _ in group:
                        self.touched[view.buffer][self.task, view, is_write] = self.bytes_of(in_all_frames(view), {})

    def check_apart(self, *loops):
        """No loop touches what another writes, in any frame."""
        for one, other in itertools.permutations(loops):
            written = [self.bytes_of(in_all_frames(view), {}) for call in one.body for view in call.writes]
            for view in (view for call in other.body for view in (*call.reads, *call.writes)):
                touched = self.bytes_of(in_all_frames(view), {})
                assert not any(np.shares_memory(touched, it) for it in written), "loops side by side overlap"

    def holds(self, view, twin, frames):
        return (self.bytes_of(view, frames) == value_of(twin)).all()

    def bytes_of(self, view, frames):
        """numpy refuses a view that reaches out of its base."""
        if 0 in view.shape:
            return np.empty(0, np.int32)
        size, offset = view.dtype.itemsize, view.offset + sum(frames[clock] * step for clock, step in view.moves)
        strides = [4 * size * stride for stride in view.strides]
        return np.ndarray((*view.shape, size), np.int32, self.bases[view.buffer], 4 * size * offset, (*strides, 4))

    def check_races(self, after):
        ancestors = []
        for task, earlier in enumerate(after):
            ancestors.append({task}.union(*(ancestors[other] for other in earlier)))
        for accesses in self.touched.values():
            for (one, first), (two, second) in itertools.combinations(accesses.items(), 2):
                if (one[2] or two[2]) and one[0] not in ancestors[two[0]]:
                    assert not np.shares_memory(first, second), f"tasks {one[0]} and {two[0]} may run at once"


def value_of(twin):
    return twin.offset * twin.dtype.itemsize // APART


def in_all_frames(view):
    counts, steps = [clock.count for clock, _ in view.moves], [step for _, step in view.moves]
    return View(view.buffer, view.dtype, view.offset, (*counts, *view.shape), (*steps, *view.strides))
