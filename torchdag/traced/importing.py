"""from_torch: a net and its weights from a torch module or function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torchdag.errors import DefinitionError
from torchdag.layers import Input
from torchdag.layers.definition import LayerDef, NetDef, State
from torchdag.net import Net
from torchdag.runtime.tracer.capture import Blank
from torchdag.runtime.tracer.rewrites.recurrent import refuse_packing
from torchdag.scope import Scope
from torchdag.traced.code import Code, numbered
from torchdag.traced.layer import Traced


def from_torch(model: Callable[..., Any], /, *examples: Any, **named_examples: Any) -> tuple[Net, Scope]:
    """A net that computes what `model(*examples)` does, for any shapes, and a scope with copies of its weights.

    The net's inputs are the tensor arguments, by their names. A dict's keys name the outputs; a lone tensor is
    "output", and a tuple's items are "output0", "output1" and so on. One named "loss" has a loss weight of 1.
    """
    if not callable(model) or isinstance(model, type | torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise DefinitionError(f"from_torch takes a plain module or function and then example inputs, not {model!r}.")
    if any(isinstance(it, nn.utils.rnn.PackedSequence) for it in (*examples, *named_examples.values())):
        refuse_packing()
    name = _name_of(model)
    code = Code(model, examples, named_examples, name, Tensor)
    inputs = _inputs(model, examples, named_examples)
    weights = [weight.values for weight in code.weights]
    dtype, device = _placement(weights, [*inputs.values()])
    _require_exact(code, dtype)

    layer = Traced(code=code, examples=tuple(map(Blank.like, inputs.values())), dtype=dtype, training=code.training)
    shapes = tuple(tuple(tensor.shape) for tensor in inputs.values())
    outputs = layer.result_names(shapes)
    loss_weights = tuple(float(output == "loss") for output in outputs)
    layers = [LayerDef(name, replace(layer, names=outputs), tuple(inputs), outputs, loss_weights)]
    if inputs:
        layers.insert(0, LayerDef(f"{name}/inputs", Input(shape=shapes), (), tuple(inputs)))
    net, scope = Net(NetDef(name, tuple(layers), State("train" if code.training else "test"))), Scope(device, dtype)
    net.init(scope)
    for weight in code.weights:
        if weight.learned and not weight.trains:
            scope.freeze(weight.layer, weight.position)
    return net, scope


def _name_of(model: Any) -> str:
    owner = getattr(model, "__self__", model)
    name = getattr(owner, "__name__", type(owner).__name__)
    return name if name.isidentifier() else "function"


def _inputs(model: Any, examples: Sequence[Any], named_examples: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors among the arguments, in order and by name."""
    names = [f"input{index}" for index in range(len(examples))]
    try:
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except ValueError:
        pass  # torch's own functions have none
    else:
        try:
            bound = signature.bind(*examples, **named_examples)
        except TypeError as error:
            raise DefinitionError(f"The examples do not fit the arguments {signature}: {error}.") from None
        names = []
        for name, value in bound.arguments.items():
            is_many = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            names += [f"{name}{index}" for index in range(len(value))] if is_many else [name]
    inputs: dict[str, Tensor] = {}
    for name, value in (*zip(names, examples, strict=False), *named_examples.items()):
        inputs |= numbered(name, value)
    if len(inputs) != sum(isinstance(leaf, Tensor) for leaf in tree_leaves((examples, dict(named_examples)))):
        raise DefinitionError(f"Two inputs would have the same name among {list(inputs)}. Rename an argument.")
    return inputs


def _placement(weights: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[torch.dtype, torch.device]:
    """The weights' widest dtype and their device, or else the inputs'."""
    for tensors in (weights, inputs):
        if floats := [tensor for tensor in tensors if tensor.is_floating_point()]:
            return max((tensor.dtype for tensor in floats), key=lambda dtype: dtype.itemsize), floats[0].device
    return torch.get_default_dtype(), inputs[0].device if inputs else torch.get_default_device()


def _require_exact(code: Code, dtype: torch.dtype) -> None:
    """A scope holds every buffer as floating-point numbers, in float32 at least."""
    for weight in code.weights:
        values = weight.values
        if values.is_complex() or values.layout is not torch.strided:
            raise DefinitionError(f'"{weight.name}" is complex or sparse. Only dense real tensors can be traced.')
        if not values.is_floating_point():
            stored = values.to(torch.promote_types(dtype, torch.float32))
            if not torch.equal(stored.to(values.dtype), values):
                raise DefinitionError(
                    f'The buffer "{weight.name}" holds numbers too large for {stored.dtype}. Make it a plain attribute.'
                )
