"""Move a net's parameters between a scope and weights files."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from torchdag.dense import plain_tensors
from torchdag.errors import FileError
from torchdag.formats.checkpoints import SUFFIXES, is_checkpoint, read_checkpoint, write_checkpoint
from torchdag.formats.files import FilePath, FileSource, Readable, as_sources
from torchdag.formats.stored import LayerWeights, Stored
from torchdag.formats.weights import fits, read_weights, write_weights
from torchdag.graph.graph import Graph
from torchdag.graph.parameters import Parameter, Slot, Use
from torchdag.layers import BatchNorm
from torchdag.runtime.params import Binding, create_params, draw
from torchdag.runtime.state import ScopeState
from torchdag.state_dicts import entries_of, read_state, shapes_of, some_keys, under_own_keys
from torchdag.unnamed import renumbered

_ABSENT = "not in the file"
FINE_TUNING_HINT = "To fine-tune, pass strict=False, which fills those layers as init would."


def load_weights(
    graph: Graph,
    scope: ScopeState,
    files: Readable | Sequence[Readable],
    strict: bool,
    seed: int,
    *,
    exact: bool = False,
) -> list[str]:
    """With `exact`, a half type keeps what it rounds away, for training to go on from."""
    if not (paths := as_sources(files)):
        raise FileError("The list of weights files is empty. Give at least one path, or call net.init(scope).")
    with plain_tensors():
        values, problems = _gather(graph, paths, strict)
    if problems and strict:
        listing = "".join(f'\n  "{layer}": {problem}' for layer, problem in problems.items())
        raise FileError(
            f"{' and '.join(map(str, paths))} {'do' if len(paths) > 1 else 'does'} not fill {len(problems)} layer(s):"
            f"{listing}\n{FINE_TUNING_HINT}"
        )
    _warn_of_unscaled_statistics(graph, values)

    with scope.shared.lock, plain_tensors():
        # All that can fail comes before the first change to the scope.
        values |= {parameter: draw(parameter, seed) for parameter in graph.parameters if parameter not in values}
        create_params(graph, scope, seed, unfilled=values)
        for parameter, blob in Binding([graph], scope).blobs.items():
            blob.load(values[parameter].reshape(parameter.shape), exact=exact)
            scope.shared.writes.note([blob.data])
    return list(problems)


def overlay_weights(graph: Graph, scope: ScopeState, path: FileSource) -> list[str]:
    """As Caffe loads: the layers that the file lacks stay as they are, and are returned. A misfit is an error."""
    with scope.shared.lock, plain_tensors():
        values, problems = _gather(graph, [path], strict=False)
        if misfits := [f'\n  "{layer}": {problem}' for layer, problem in problems.items() if problem != _ABSENT]:
            raise FileError(
                f"{path} does not fit {len(misfits)} layer(s):{''.join(misfits)}\nTo train them afresh, rename them."
            )
        _warn_of_unscaled_statistics(graph, values)
        blobs = Binding([graph], scope).blobs
        for parameter, stored in values.items():
            blobs[parameter].load(stored.reshape(parameter.shape))
        scope.shared.writes.note(blobs[parameter].data for parameter in values)
    return list(problems)


def _gather(graph: Graph, paths: Sequence[FileSource], strict: bool) -> tuple[dict[Parameter, Tensor], dict[str, str]]:
    """What the files hold for the net, and what is wrong with each layer that they do not fill."""
    taken: list[tuple[Slot, Tensor]] = []
    misfits: dict[str, str] = {}
    strict = strict and len(paths) == 1  # one of several files need not fill the net
    for path in paths:
        stored, strays = (
            _read_checkpoint(graph, path, strict) if is_checkpoint(path) else (_read(graph, path, strict), {})
        )
        for layer in filter(stored.__contains__, graph.holders):
            blobs, uses = stored[layer], graph.holders[layer][1]
            if layer not in strays and _fit(graph, blobs, uses):
                taken += [(uses[index].slot, blob) for index, blob in blobs.items()]
                misfits.pop(layer, None)
            else:
                # The last file that has a layer decides, so an earlier one does not quietly stand in for it.
                slots = {use.slot for use in uses}
                taken = [(slot, blob) for slot, blob in taken if slot not in slots]
                found = [tuple(blobs[index].shape) for index in sorted(blobs)]
                wanted = [use.param.shape for use in uses]
                misfits[layer] = (
                    f"{path if len(paths) > 1 else 'the file'} has the shapes {found}, the net needs {wanted}"
                    + (f"; the layer has no place for {some_keys(strays[layer])}" if layer in strays else "")
                )
                if isinstance(graph.holders[layer][0].layer, BatchNorm) and found == [*wanted, wanted[0], wanted[0]]:
                    misfits[layer] += "; if NVCaffe wrote it, add scale_bias: true to batch_norm_param"
    values = {graph.slots[slot]: blob for slot, blob in taken}
    # A layer that the files lack is still filled when it shares all of its parameters with others.
    return values, {
        layer: misfits.get(layer, "not in the files" if len(paths) > 1 else _ABSENT)
        for layer, (_, uses) in graph.holders.items()
        if layer in misfits or any(graph.slots[use.slot] not in values for use in uses)
    }


def _read(graph: Graph, path: FileSource, strict: bool) -> Stored:
    def sizes(blobs: dict[int, Tensor]) -> tuple[int, ...]:
        return tuple(blobs[index].numel() for index in sorted(blobs))

    wanted = {layer: tuple(math.prod(use.param.shape) for use in uses) for layer, (_, uses) in graph.holders.items()}
    return renumbered(read_weights(path), wanted, sizes, strict=strict)


def _read_checkpoint(graph: Graph, path: FileSource, strict: bool) -> tuple[Stored, dict[str, list[str]]]:
    """A torch file's tensors by layer; and the keys that a layer has there but not here, such as a bias."""
    entries = entries_of(graph)
    rekey = partial(under_own_keys, shapes=shapes_of([graph], entries), strict=strict)
    state = read_checkpoint(path, entries, rekey) if entries else {}
    layers = {key.rpartition(".")[0]: entry.slot[0] for key, entry in entries.items() if "." in key}
    stored: Stored = {}
    strays: dict[str, list[str]] = {}
    for key, tensor in state.items():
        if key in entries:
            layer, index = entries[key].slot
            stored.setdefault(layer, {})[index] = tensor
        elif (module := key.rpartition(".")[0]) in layers:
            stored.setdefault(layers[module], {})
            strays.setdefault(layers[module], []).append(key)
    return stored, strays


def _fit(graph: Graph, blobs: dict[int, Tensor], uses: Sequence[Use]) -> bool:
    """A shared parameter may be absent, since Caffe's HDF5 files have it only in the layer that owns it."""
    return max(blobs) < len(uses) and all(
        fits(blobs[index].shape, use.param.shape) if index in blobs else len(graph.slots[use.slot].uses) > 1
        for index, use in enumerate(uses)
    )


def _warn_of_unscaled_statistics(graph: Graph, values: dict[Parameter, Tensor]) -> None:
    def is_unscaled(layer: str) -> bool:
        mean, variance, factor = (
            values.get(graph.slots[use.slot], torch.zeros(1, device="cpu")) for use in graph.holders[layer][1][:3]
        )
        return not factor.any() and bool(mean.any() or variance.any())

    if layers := [
        name
        for name, (node, _) in graph.holders.items()
        if isinstance(node.layer, BatchNorm) and not node.layer.is_nvcaffes and is_unscaled(name)
    ]:
        warnings.warn(
            f"The BatchNorm layer(s) {layers} have statistics but a third blob of 0, as NVCaffe writes them. Like "
            "Caffe, they will use a mean and a variance of 0. To use the statistics, set that blob to 1.",
            stacklevel=4,
        )


def save_weights(graph: Graph, scope: ScopeState, path: FilePath, *, hdf5: bool = False) -> None:
    if not hdf5 and Path(path).suffix.lower() in SUFFIXES:
        write_checkpoint(path, read_state([graph], entries_of(graph), scope, idle=True))
        return
    with scope.shared.lock, plain_tensors():
        write_weights(path, graph.name, layer_weights(graph, scope), hdf5=hdf5)


def layer_weights(graph: Graph, scope: ScopeState, *, exact: bool = False) -> list[LayerWeights]:
    """With `exact`, a half type gives its values as they were before rounding. The root's lock must be held."""
    return [
        LayerWeights(name, graph.holders[name][0].layer.type, [it.exact_data() if exact else it.data for it in blobs])
        for name, blobs in Binding([graph], scope).by_layer(graph).items()
    ]
