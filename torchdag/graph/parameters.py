"""Join the parameters that layers share by name, and settle their multipliers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchdag.errors import DefinitionError
from torchdag.graph.node import Node
from torchdag.layers import Param, Shape
from torchdag.layers.definition import ParamSpec

Slot = tuple[str, int]  # a layer's name and the position of one of its parameters


class Use(NamedTuple):
    """One layer's claim on a parameter."""

    slot: Slot
    param: Param
    spec: ParamSpec
    device: str | None


@dataclass(frozen=True, eq=False)
class Parameter:
    uses: tuple[Use, ...]  # the first one owns it, and gives its shape and filler
    lr_mult: float
    decay_mult: float

    @property
    def slot(self) -> Slot:
        return self.uses[0].slot

    @property
    def shape(self) -> Shape:
        return self.uses[0].param.shape

    @property
    def learned(self) -> bool:
        return all(use.param.learned for use in self.uses)


def collect_uses(node: Node, params: Sequence[Param]) -> list[Use]:
    if len(node.param_specs) > len(params):
        raise DefinitionError(
            f"{node} has {len(node.param_specs)} param spec(s) for {len(params)} parameter(s); remove the extra ones."
        )
    specs = node.param_specs + (ParamSpec(),) * (len(params) - len(node.param_specs))
    return [Use((node.name, index), param, specs[index], node.device) for index, param in enumerate(params)]


def share_parameters(uses: Mapping[str, Sequence[Use]]) -> dict[Slot, Parameter]:
    """The parameter behind each slot, in the order of the layers."""
    groups: dict[str | Slot, list[Use]] = {}
    for node_uses in uses.values():
        for use in node_uses:
            group = groups.setdefault(use.spec.name or use.slot, [])
            if group:
                _check_shapes(group[0], use)
            group.append(use)
    joined = {key: _join(group) for key, group in groups.items()}
    return {use.slot: joined[use.spec.name or use.slot] for node_uses in uses.values() for use in node_uses}


def _check_shapes(owner: Use, sharer: Use) -> None:
    first, second = owner.param.shape, sharer.param.shape
    same_count = math.prod(first) == math.prod(second)
    if first == second or (same_count and sharer.spec.share_mode == "PERMISSIVE"):
        return
    remedy = "set share_mode: PERMISSIVE on the second" if same_count else "give them different param names"
    raise DefinitionError(
        f'Layers "{owner.slot[0]}" and "{sharer.slot[0]}" share the param "{sharer.spec.name or sharer.slot[1]}", '
        f"but need the shapes {first} and {second}; {remedy}."
    )


def _join(uses: Sequence[Use]) -> Parameter:
    def multiplier(option: str) -> float:
        given = {value: use.slot[0] for use in uses if (value := getattr(use.spec, option)) is not None}
        if len(given) > 1:
            claims = ", ".join(f'{value} in layer "{layer}"' for value, layer in given.items())
            raise DefinitionError(f'The shared param "{uses[0].spec.name}" has {option} {claims}; give one value.')
        return float(next(iter(given), 1.0))

    if not all(use.param.learned for use in uses):
        return Parameter(tuple(uses), lr_mult=0.0, decay_mult=0.0)
    return Parameter(tuple(uses), multiplier("lr_mult"), multiplier("decay_mult"))
