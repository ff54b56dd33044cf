"""A solver's weights and state, to and from Caffe's pair of files."""

from __future__ import annotations

import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdag import weights
from torchdag.dense import plain_tensors
from torchdag.errors import FileError, RunError
from torchdag.formats.files import FilePath, holding
from torchdag.formats.states import ASIDE, SavedState, read_state, write_state
from torchdag.formats.weights import fits
from torchdag.graph.graph import Graph
from torchdag.graph.parameters import Parameter
from torchdag.layers.tensors import wide_dtype
from torchdag.runtime import refs
from torchdag.runtime.state import ScopeState
from torchdag.solvers.optimizers import history_size
from torchdag.solvers.schedules import MultiStep, Warmup, steps_before
from torchdag.solvers.step import TrainingStep
from torchdag.unnamed import renumbered

Nets = Sequence[tuple[Graph, ScopeState]]  # the nets that train, then the test nets
_MOST_STEPS = 1_000_000  # of the rate; a resumed MultiStep lists each


def paths(prefix: FilePath, iteration: int, hdf5: bool) -> tuple[str, str]:
    stem, suffix = f"{os.fspath(prefix)}_iter_{iteration}", ".h5" if hdf5 else ""
    return f"{stem}.caffemodel{suffix}", f"{stem}.solverstate{suffix}"


def last(prefix: FilePath | None) -> Path | None:
    """The state with the most iterations."""
    if prefix is None:
        raise RunError("restore needs a path, or a solver with a snapshot_prefix to look under.")
    stem = Path(f"{os.fspath(prefix)}_iter_")
    pattern = re.compile(re.escape(stem.name) + r"(\d+)\.solverstate(\.h5)?")
    candidates = [
        *stem.parent.glob(f"*.solverstate*{ASIDE}/*"),
        *stem.parent.glob("*"),
    ]  # of two alike, the later counts
    found = {int(match[1]): path for path in candidates if (match := pattern.fullmatch(path.name))}
    return found[max(found)] if found else None


def save(step: TrainingStep, losses: deque[float], nets: Nets, prefix: FilePath, hdf5: bool) -> str:
    step.scope.wait_for_checks()
    model, path = paths(prefix, step.iteration, hdf5)
    make_folder(prefix)
    with plain_tensors():
        dtype = wide_dtype(step.scope.dtype)
        arrays = [
            (torch.zeros(parameter.shape, dtype=dtype, device="cpu") if tensor is None else tensor.cpu()).numpy()
            for parameter, tensor in _history(step)
        ]
    current_step = steps_before(step.optimizer.schedule, step.iteration)
    progress = json.dumps(progress_of(step, losses, nets)).encode()
    state = SavedState(step.iteration, model, current_step, arrays, progress)
    graph = _all_holders(step)
    with step.scope.shared.lock, plain_tensors():
        write_state(path, state, weights.layer_weights(graph, step.scope, exact=True), graph.name)
    return path


def progress_of(step: TrainingStep, losses: deque[float], nets: Nets) -> dict[str, Any]:
    """What a run needs to go on, besides its weights, history and iteration, in plain lists and numbers."""
    return {
        "version": 1,
        "draws": step.scope.shared.random.pickled_position(),
        "losses": list(losses),
        "nets": [_place(graph, scope) for graph, scope in nets],
        "steps": step.state.steps,
    }


def make_folder(prefix: FilePath) -> None:
    folder = Path(f"{os.fspath(prefix)}_").parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise FileError(f"The folder for snapshots, {folder}, cannot be made: {error}. Change the prefix.") from None
    if not os.access(folder, os.W_OK):
        raise FileError(f"The folder for snapshots, {folder}, is not writable. Change the prefix.")


def restore(step: TrainingStep, losses: deque[float], nets: Nets, path: FilePath) -> None:
    """Go on from a snapshot. All is read and checked before anything changes."""
    step.scope.wait_for_checks()
    with holding(path):
        state, slots = read_state(path), list(_history(step))
    if len(state.history) != len(slots) or state.iteration < 0:
        raise FileError(
            f"{path} holds {len(state.history)} history blobs at iteration {state.iteration}, but "
            f"{type(step.optimizer).__name__} needs {len(slots)} for this net. Resume with the solver type and the "
            "net that wrote it, or start from its weights alone."
        )
    for array, (parameter, _) in zip(state.history, slots, strict=True):
        if not fits(array.shape, parameter.shape):
            raise FileError(
                f'{path} holds a history of shape {array.shape} for layer "{parameter.slot[0]}", which needs '
                f"{parameter.shape}. Resume with the net that wrote it, or start from its weights alone."
            )
    if isinstance(step.given_schedule, MultiStep | Warmup) and state.current_step > _MOST_STEPS:
        raise FileError(f"{path} is damaged: its current_step is {state.current_step:,}. Use an earlier snapshot.")
    try:
        go_on = read_progress(json.loads(state.progress), step, losses, nets) if state.progress else None
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError, OverflowError) as error:
        raise FileError(f"{path}: its data position is damaged ({error!r}). Use an earlier snapshot.") from None
    if state.learned_net:
        model = _find_weights(state.learned_net, path)
        weights.load_weights(_all_holders(step), step.scope, [model], True, 0, exact=True)
    with plain_tensors():
        for array, (parameter, tensor) in zip(state.history, slots, strict=True):
            if tensor is not None:
                tensor.copy_(torch.from_numpy(np.require(array, requirements="W")).reshape(parameter.shape))
    step.iteration = state.iteration
    step.resume_schedule(state.iteration, state.current_step)
    step.state.steps = [state.iteration] * step.state.counted  # unless the progress has counted them
    losses.clear()
    if go_on:
        go_on()


def _all_holders(step: TrainingStep) -> Graph:
    """A graph that cannot run, but has the parameters of all the solver's nets."""
    graphs = step.graphs
    return replace(
        graphs[0],
        nodes=[node for graph in graphs for node in graph.nodes if graph.uses[node.name]],
        uses={name: uses for graph in graphs for name, uses in graph.uses.items() if uses},
        slots={slot: parameter for graph in graphs for slot, parameter in graph.slots.items()},
    )


def _history(step: TrainingStep) -> Iterator[tuple[Parameter, Tensor | None]]:
    """The optimizer's history in Caffe's order, which has a place even for what is never updated."""
    for index in range(history_size(step.optimizer)):
        for parameter in step.state.parameters:
            yield parameter, step.state.history.get(refs.history(parameter.slot, index))


def _find_weights(learned_net: str, state: FilePath) -> Path:
    # The two are written side by side, and the stored path goes stale when their folder is moved or copied.
    places = [Path(state).parent / Path(learned_net).name, Path(learned_net)]
    for place in places:
        if os.path.isfile(place):
            return place
    raise FileError(f"{state} goes with the weights {learned_net}, which are missing. Put them at {places[0]}.")


def _place(graph: Graph, scope: ScopeState) -> dict[str, Any]:
    """Where the data layers stand, and the states that recurrent layers carry from batch to batch."""
    nodes, memory = graph.nodes, scope.loop_states
    return {
        "calls": {name: cursor.calls for name, cursor in scope.cursors_of(graph).items()},
        "states": {
            node.name: [tensor.tolist() for _, tensor in sorted(memory[node.step.graph].items())]
            for node in nodes
            if node.step is not None and node.step.graph in memory
        },
    }


def _by_layer(stored: dict[str, Any], layers: Iterable[str]) -> dict[str, Any]:
    """What was stored for each layer, under the name that it has now if its net is unnamed."""
    return renumbered(stored, dict.fromkeys(layers), lambda _: None, strict=True)


def read_progress(progress: dict[str, Any], step: TrainingStep, losses: deque[float], nets: Nets) -> Callable[[], None]:
    if progress["version"] != 1:
        raise ValueError(f"version {progress['version']} needs a newer torchdag")
    seed, key = map(int, progress["draws"])
    steps = np.array(progress.get("steps", []), np.float64)
    has_steps = bool(steps.size and step.state.counted)
    if has_steps and not (steps.shape == (step.state.counted,) and (steps >= 0).all()):
        raise ValueError(f"its counts of steps do not fit the {step.state.counted} parameters that are trained")
    stored_losses, calls, states = [float(loss) for loss in progress["losses"]], [], []
    for (graph, scope), place in zip(nets, progress["nets"], strict=False):  # test nets may have been added or dropped
        cursors = scope.cursors_of(graph)
        counts = _by_layer(place["calls"], cursors)
        carried = _by_layer(place["states"], [node.name for node in graph.nodes if node.step is not None])
        for name, cursor in cursors.items():
            calls.append((cursor, max(int(counts.get(name, 0)), 0)))
        for node in graph.nodes:
            if node.step is not None:
                with plain_tensors():
                    tensors = [
                        torch.tensor(values, dtype=scope.dtype, device=node.device or scope.device)
                        for values in carried.get(node.name, ())
                    ]
                states.append((scope, node.step.graph, dict(enumerate(tensors))))

    def go_on() -> None:
        step.scope.shared.random.position = seed, key
        losses.extend(stored_losses)
        if has_steps:
            step.state.steps = steps.tolist()
        for cursor, count in calls:
            cursor.calls = count
        for scope, step_graph, tensors in states:
            scope.loop_states[step_graph] = tensors

    return go_on
