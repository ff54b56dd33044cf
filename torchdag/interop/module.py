"""as_module: a net as a torch.nn.Module. Only this file uses torch.nn and autograd."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active, _is_tracing
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.utils.dlpack import from_dlpack

from torchdag.blobs import ParamBlob
from torchdag.dense import plain_tensors
from torchdag.errors import RunError, suggest
from torchdag.graph.parameters import Slot
from torchdag.interop.module_layout import Phase, lay_out, upgraded
from torchdag.interop.module_requests import ModuleScope, Route
from torchdag.net import Net, graph_of
from torchdag.runtime.feeds import name_list
from torchdag.runtime.random import RandomStream
from torchdag.runtime.state import ScopeState, Shared
from torchdag.runtime.writes import Watch
from torchdag.scope import Scope, state_of
from torchdag.state_dicts import layer_keys, under_own_keys


def as_module(net: Net, scope: Scope, outputs: Iterable[str] | None = None) -> NetModule:
    """A torch module whose parameters share the scope's memory. It creates those that the scope cannot see yet.

    It takes the net's inputs in order or by name. It returns the one blob of `outputs`, or a tuple of several; by
    default they are the net's. It starts in the net's phase, which `train()` and `eval()` switch.
    """
    if not isinstance(net, Net):
        raise RunError(f"as_module takes a torchdag.Net and then a Scope, not a {type(net).__name__} first.")
    named = name_list(outputs)
    return NetModule(net, scope, net.outputs if named is None else named)


class NetModule(nn.Module):
    """Each layer with parameters is a submodule that holds them. Every call reads them anew, wherever they now lie."""

    def __init__(self, net: Net, scope: Scope, outputs: Sequence[str]) -> None:
        super().__init__()
        self._layout = layout = lay_out(net, scope, outputs)
        self.inputs, self.outputs = layout.inputs, tuple(outputs)
        self._scopes: dict[tuple[torch.device, torch.dtype], ModuleScope] = {}
        self._like = torch.empty(0, device=scope.device, dtype=scope.dtype)  # for a net without parameters
        self._leader = next((index for index, it in enumerate(layout.entries) if it.learned and it.follows_scope), None)
        # Keep the data layers' places, but not the caller's scope, whose memory a move to a GPU should free.
        state = state_of(scope)
        shared = state.shared
        self._data = _data_scope(Shared(RandomStream(shared.random.seed), shared.lock, writes=shared.writes))
        nodes = [node for phase in layout.phases.values() for node in graph_of(phase.net).dynamic_nodes]
        self._data.cursors = {node.cursor_key: state.cursor(node.cursor_key) for node in nodes}

        self._keys: dict[str, str] = {}
        self._keys = layer_keys([entry.slot[0] for entry in layout.entries], dir(self))
        for entry in layout.entries:
            if (key := self._keys[entry.slot[0]]) not in self._modules:
                self.add_module(key, LayerParams())
            with plain_tensors():
                tensor = _alias(_blob(scope, entry.slot).data)
                if entry.learned:
                    getattr(self, key).register_parameter(entry.name, nn.Parameter(tensor, entry.trains))
                else:
                    getattr(self, key).register_buffer(entry.name, tensor)
        self.train(net.phase == "train")

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling():  # there is nothing to trace; the decorator would import the compiler
            return torch.compiler.disable(self.forward)(*inputs, **named)
        name = "train" if self.training else "test"
        if (phase := self._layout.phases.get(name)) is None:
            raise RunError(self._layout.refusals[name])
        feeds = self._feeds(phase, inputs, named)
        for layer in self.children():  # torch's pruning and spectral_norm compute the weight in such a hook
            for hook in layer._forward_pre_hooks.values():  # noqa: SLF001  # torch has no public list of them
                hook(layer, ())
        params = [tensor.contiguous() for tensor in self._tensors()]
        refuse_transforms((*feeds.values(), *params))
        tracking = torch.is_grad_enabled()
        wants = [tracking and isinstance(it, Tensor) and it.requires_grad for it in (*feeds.values(), *params)]
        scope = self._scope_for(params)
        route = scope.route(phase, feeds, params, wants)
        stored = {slot: params[position].detach() for slot, position in phase.positions.items()}
        leaves = [*map(feeds.get, route.inputs), *(params[phase.positions[it.slot]] for it in route.parameters)]
        if leaves:
            outputs = NetFunction.apply((scope, route, feeds, stored, self._data.shared.writes.watch()), *leaves)
        else:
            outputs, _ = scope.forward(route, feeds, stored)
        results = dict(zip(phase.outputs, outputs, strict=True))
        return results[self.outputs[0]] if len(self.outputs) == 1 else tuple(map(results.get, self.outputs))

    def copy_to(self, scope: Scope) -> None:
        """Write the parameters and statistics into a scope, as is needed once they no longer share its memory."""
        blobs = [_blob(scope, entry.slot) for entry in self._layout.entries]
        pairs = list(zip(blobs, self._tensors(), strict=True))
        for entry, (blob, tensor) in zip(self._layout.entries, pairs, strict=True):
            if blob.shape != tensor.shape:
                raise RunError(
                    f'The {entry.name} of layer "{entry.slot[0]}" has the shape {tuple(tensor.shape)}, but the scope '
                    f"has one of shape {blob.shape}, from another net. Use a scope of this net."
                )
        for blob, tensor in pairs:
            blob.data = tensor
            if blob.data.data_ptr() != tensor.data_ptr():
                state_of(scope).shared.writes.note([blob.data])

    def extra_repr(self) -> str:
        return f"inputs={list(self.inputs)}, outputs={list(self.outputs)}"

    def _feeds(self, phase: Phase, inputs: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        if len(inputs) > len(self.inputs):
            raise RunError(f"The module takes the inputs {list(self.inputs)}, but got {len(inputs)} in order.")
        feeds = dict(zip(self.inputs, inputs, strict=False))
        for name in named:
            if name in feeds:
                raise RunError(f'The input "{name}" is given twice, in order and by name. Leave one out.')
            if name not in self._layout.blobs:
                hint = suggest(name, self._layout.blobs) or f" Its inputs are {list(self.inputs)}."
                raise RunError(f'The net has no blob "{name}".{hint}')
        present = graph_of(phase.net).shapes
        return {name: value for name, value in (feeds | named).items() if value is not None and name in present}

    def _tensors(self) -> list[Tensor]:
        return [getattr(self._modules[self._keys[entry.slot[0]]], entry.name) for entry in self._layout.entries]

    def _scope_for(self, params: Sequence[Tensor]) -> ModuleScope:
        like = self._like if self._leader is None else params[self._leader]
        place = like.device, like.dtype
        if place not in self._scopes:
            self._scopes[place] = ModuleScope(*place, self._layout.entries, self._data)
        return self._scopes[place]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> NetModule:
        """What `to`, `double`, `cuda` and the like call, also from a parent."""
        super()._apply(fn, recurse)
        self._like = fn(self._like)
        place = self._like.device, self._like.dtype
        self._scopes = {place: self._scopes[place]} if place in self._scopes else {}
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any) -> None:
        """torch calls this with a dict of its own, from which it then serves the submodules."""
        stored = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        shapes = {key: tuple(tensor.shape) for key, tensor in self.state_dict(prefix=prefix).items()}
        state_dict.update(under_own_keys(stored, shapes, strict=False))  # torch does not say whether it is strict
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)

    def __getstate__(self) -> dict[str, Any]:
        calls = {key: cursor.calls for key, cursor in self._data.cursors.items()}
        seed, _ = self._data.shared.random.pickled_position()
        return super().__getstate__() | {"_scopes": {}, "_data": (seed, calls)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        seed, calls = state["_data"]
        data = _data_scope(Shared(RandomStream(seed)))
        for key, count in calls.items():
            data.cursor(key).calls = count
        super().__setstate__(state | {"_scopes": {}, "_data": data, "_layout": upgraded(state["_layout"])})


class LayerParams(nn.Module):
    """One layer's parameters, and its statistics as buffers."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> LayerParams:
        statistics = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, old in statistics.items():
            new = self.get_buffer(name)
            if new.dtype != old.dtype and new.dtype.itemsize < 4:  # sums over many batches, which it cannot hold
                setattr(self, name, old.to(new.device, torch.float32))
        return self

    def extra_repr(self) -> str:
        tensors = (*self.named_parameters(recurse=False), *self.named_buffers(recurse=False))
        return ", ".join(f"{name}={tuple(tensor.shape)}" for name, tensor in tensors)


class NetFunction(torch.autograd.Function):
    """One call of a net. The `leaves` are the inputs and then the parameters that its route gives gradients."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[ModuleScope, Route, Any, dict[Slot, Tensor], Watch], *leaves: Tensor
    ) -> tuple[Tensor, ...]:
        scope, route, feeds, params, ctx.watch = call
        outputs, result = scope.forward(route, feeds, params)
        ctx.scope, ctx.route = scope, route
        ctx.devices = [leaf.device for leaf in leaves]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(it for it, has in zip(outputs, route.differentiable, strict=True) if not has))
        # As saved tensors, the parameters are checked for changes and the values are freed after backward. But the
        # values of a layer that runs in Python belong to its session, so a checkpoint must not swap them for others.
        bases = [] if result.sessions else [base.as_strided((base.numel(),), (1,)) for base in result.bases]
        ctx.result = result if result.sessions else result._replace(bases=[])
        ctx.statistics = {slot: params[slot] for slot in route.phase.statistics}
        ctx.slots = [slot for slot in params if slot not in ctx.statistics]
        ctx.save_for_backward(*map(params.get, ctx.slots), *bases)
        return outputs

    @staticmethod
    def backward(ctx: Any, *output_diffs: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward(output_diffs)
        saved, count = ctx.saved_tensors, len(ctx.slots)
        params = {slot: tensor.contiguous() for slot, tensor in zip(ctx.slots, saved, strict=False)} | ctx.statistics
        if ctx.watch.addresses and (changed := [slot for slot in ctx.slots if ctx.watch.has_seen(params[slot])]):
            raise RunError(
                f'The scope changed the parameters of layer "{changed[0][0]}" after the module\'s forward, so the '
                "gradient would be wrong. Call backward before you update or load weights, or call the module again."
            )
        result = ctx.result._replace(bases=[*ctx.result.bases, *saved[count:]])
        diffs = ctx.scope.backward(ctx.route, result, params, output_diffs)
        return None, *(
            diff if diff is None else diff.to(device) for diff, device in zip(diffs, ctx.devices, strict=True)
        )


def refuse_double_backward(output_diffs: Sequence[Tensor | None]) -> None:
    if torch.is_grad_enabled():
        raise RunError(
            "A torchdag net has no double backward, so a gradient through it cannot be taken with "
            "create_graph=True. Leave that out, or write this part of the model in torch."
        )
    if any(diff is not None and is_legacy_batchedtensor(diff) for diff in output_diffs):
        raise RunError("A torchdag net takes one gradient at a time. Leave out vectorize and is_grads_batched.")


def refuse_transforms(tensors: Iterable[Any]) -> None:
    if _are_functorch_transforms_active():
        raise RunError("torch.func's grad, vmap and jvp cannot enter a torchdag net. Use torch.autograd.grad.")
    if _is_tracing():
        raise RunError("A torchdag net cannot be traced. For ONNX, use torchdag.export_onnx.")
    has_duals = forward_ad._current_level >= 0  # noqa: SLF001  # asking each tensor would slow every call
    if has_duals and any(isinstance(it, Tensor) and forward_ad.unpack_dual(it).tangent is not None for it in tensors):
        raise RunError("A torchdag net has no forward-mode derivative, but got a dual tensor. Use torch.autograd.grad.")


def _data_scope(shared: Shared) -> ScopeState:
    """A scope that only holds cursors."""
    return ScopeState(torch.device("cpu"), torch.float32, shared)


def _blob(scope: Scope, slot: Slot) -> ParamBlob:
    if (blob := state_of(scope).find_param(slot)) is None:
        raise RunError(f'The scope has no parameters for the layer "{slot[0]}". Call net.init(scope) first.')
    return blob


def _alias(data: Tensor) -> Tensor:
    """The same memory, with a storage and a version of its own.

    As a view of the scope's flat buffer, it would be saved with all of that, and count as changed with any of it.
    """
    return data.data if data.is_meta else from_dlpack(data)
