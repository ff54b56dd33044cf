"""Write a net in Python: `layers.Type(*bottoms, **options)` gives tops, and a NetSpec names them."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torchdag.caffe.lacking import refuse
from torchdag.caffe.proto import caffe_pb2
from torchdag.errors import DefinitionError, suggest
from torchdag.formats.schema import Message, is_repeated

# A layer type's own options, such as "Pooling": "pooling_param".
_BLOCKS = {
    field.message_type.name.removesuffix("Parameter"): field.name
    for field in caffe_pb2.LayerParameter.DESCRIPTOR.fields
    if field.name.endswith("_param")
}


class Function:
    """One layer. With `ntop=0`, it is what a NetSpec names."""

    def __init__(self, type_name: str, inputs: Iterable[Top], params: Mapping[str, Any]) -> None:
        self.type_name, self.inputs, self.params = type_name, tuple(inputs), dict(params)
        for bottom in self.inputs:
            if not isinstance(bottom, Top):
                raise DefinitionError(
                    f"The bottoms of {type_name} are tops of other layers, such as n.data, not {bottom!r}."
                )
        self.ntop, self.in_place = self.params.pop("ntop", 1), self.params.pop("in_place", False)
        self.tops = tuple(Top(self, index) for index in range(self.ntop))


class Top:
    def __init__(self, fn: Function, n: int) -> None:
        self.fn, self.n = fn, n

    def to_proto(self) -> Message:
        return to_proto(self)


class NetSpec:
    """A top that is assigned to an attribute or item takes its name, and so does the layer of a first top."""

    tops: OrderedDict[str, Top | Function]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __setattr__(self, name: str, top: Top | Function) -> None:
        self.tops[name] = top

    def __getattr__(self, name: str) -> Any:
        tops = vars(self).get("tops", {})
        return tops[name] if name in tops else refuse("This NetSpec", name, tops)

    __setitem__ = __setattr__

    def __getitem__(self, name: str) -> Any:
        return self.tops[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tops

    def to_proto(self) -> Message:
        for name, top in self.tops.items():
            if not isinstance(top, Top | Function):
                raise DefinitionError(f'"{name}" is {top!r}, not a top. Give each of a layer\'s tops its own name.')
        return _write(self.tops.values(), {top: name for name, top in self.tops.items()})


def to_proto(*tops: Top | Function) -> Message:
    """A NetParameter with the layers that the tops need, under automatic names."""
    return _write(tops, {})


def _write(ends: Iterable[Top | Function], names: dict[Top | Function, str]) -> Message:
    net, counts = caffe_pb2.NetParameter(), Counter[str]()
    written: dict[Function, Message] = {}

    def name(item: Top | Function, kind: str) -> str:
        if item not in names:
            counts[kind] += 1
            names[item] = f"{kind}{counts[kind]}"
        return names[item]

    pending = [end.fn if isinstance(end, Top) else end for end in ends][::-1]
    while pending:  # no recursion, since nets can be deep
        if (function := pending[-1]) in written:
            pending.pop()
        elif earlier := [bottom.fn for bottom in function.inputs if bottom.fn not in written]:
            pending += reversed(earlier)
        else:
            kind = function.type_name
            bottoms = [written[bottom.fn].top[bottom.n] for bottom in function.inputs]
            tops = bottoms if function.in_place else [name(top, kind) for top in function.tops]
            own_name = name(function.tops[0] if function.tops else function, kind)
            written[function] = layer = net.layer.add(name=own_name, type=kind, bottom=bottoms, top=tops)
            _set_options(layer, function.params)
    return net


def _set_options(layer: Message, options: Mapping[str, Any]) -> None:
    block = getattr(layer, _BLOCKS[layer.type]) if layer.type in _BLOCKS else layer
    for name, value in options.items():
        try:
            if name not in (own := block.DESCRIPTOR.fields_by_name) and name not in layer.DESCRIPTOR.fields_by_name:
                hint = suggest(name, own) if block is not layer else ""
                raise ValueError(
                    f"there is no such option.{hint or ' It may belong in a block, such as x_param=dict()'}"
                )
            _assign(block if name in own else layer, name, value)
        except (TypeError, ValueError, AttributeError) as error:
            raise DefinitionError(f'Layer "{layer.name}" ({layer.type}): {name}={value!r}: {error}') from None


def _assign(message: Message, name: str, value: Any) -> None:
    if (field := message.DESCRIPTOR.fields_by_name.get(name)) is None:
        fields = message.DESCRIPTOR.fields_by_name
        raise ValueError(f'{message.DESCRIPTOR.name} has no field "{name}".{suggest(name, fields)}')
    target, many = getattr(message, name), is_repeated(field)
    items = list(value) if many and isinstance(value, list | tuple) else [value]
    if field.message_type:
        for item in items:
            part = target.add() if many else target
            if isinstance(item, Mapping):
                for key, inner in item.items():
                    _assign(part, key, inner)
            else:
                part.MergeFrom(item)
    elif many:
        target.extend(items)
    else:
        if field.enum_type and isinstance(value, str):
            value = field.enum_type.values_by_name[value].number if value in field.enum_type.values_by_name else value
        setattr(message, name, value)


class _Layers:
    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("_"):
            refuse("layers", type_name, ())

        def add(*bottoms: Top, **options: Any) -> Any:
            function = Function(type_name, bottoms, options)
            return function.tops[0] if function.ntop == 1 else function.tops or function

        return add


class _Params:
    """`params.Pooling.MAX` is `caffe_pb2.PoolingParameter.MAX`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(caffe_pb2, f"{name}Parameter", None) or refuse("params", name, _BLOCKS)


layers, params = _Layers(), _Params()
