"""A Builder's handle to a blob, which takes a tensor's operators and methods."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchdag.errors import DefinitionError
from torchdag.layers import Shape


@dataclass(frozen=True)
class _Method:
    __name__: str

    def __call__(self, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        found = getattr(tensor, self.__name__)
        return found(*args, **kwargs) if callable(found) else found


def _operator(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Top, *others: Any) -> Any:
        if any(isinstance(other, bool) for other in others):
            raise DefinitionError(
                "`a == b` on two tops compares the handles, and gives a bool. Use a.eq(b) or a.ne(b)."
            )
        return self.apply(function, *others, self) if reflected else self.apply(function, self, *others)

    return method


@dataclass(frozen=True, eq=False)
class Top:
    """A blob that a Builder has defined. Each operator, tensor method or torch function on it adds a layer."""

    name: str
    shape: Shape
    dtype: torch.dtype | None = field(default=None, repr=False)  # if it is known not to be a float's
    apply: Any = field(default=None, repr=False)  # its builder's

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, reflected=True)
    __matmul__, __rmatmul__ = _operator(operator.matmul), _operator(operator.matmul, reflected=True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, reflected=True)
    __floordiv__, __mod__ = _operator(operator.floordiv), _operator(operator.mod)
    __neg__, __abs__, __getitem__ = _operator(operator.neg), _operator(operator.abs), _operator(operator.getitem)
    __and__, __or__, __invert__ = _operator(operator.and_), _operator(operator.or_), _operator(operator.invert)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __iter__ = None  # or Python would iterate by indexing, and add a layer for each row

    def __eq__(self, other: object) -> Any:
        """With a number or a tensor it adds a layer. Two tops compare as handles, so that lists and dicts find them."""
        if isinstance(other, Real | Tensor):
            return self.apply(operator.eq, self, other)
        return isinstance(other, Top) and (self.name, self.shape) == (other.name, other.shape)

    def __ne__(self, other: object) -> Any:
        return self.apply(operator.ne, self, other) if isinstance(other, Real | Tensor) else not self == other

    def __hash__(self) -> int:
        return hash((self.name, self.shape))

    def __bool__(self) -> bool:
        if self.dtype is not None:
            raise DefinitionError(f'"{self.name}" has no values yet for Python to branch on. Choose with torch.where.')
        return True

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "mT"):
            return self.apply(_Method(name), self)
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(
                f'A top has no attribute "{name}". It has a name, a shape, and the methods of a tensor.'
            )
        if name.endswith("_"):
            raise AttributeError(f"A top cannot be changed in place. Use what {name[:-1]} returns.")
        if name in ("size", "numel"):
            raise AttributeError("Sizes change with the feeds. Read them inside the function that you give to b.apply.")
        return lambda *args, **kwargs: self.apply(_Method(name), self, *args, kwargs=kwargs)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = tree_leaves((args, kwargs))
        if any(isinstance(leaf, torch.nn.Parameter) for leaf in leaves):
            raise DefinitionError("A module's parameters would not be trained this way. Use b.apply(module, top).")
        return next(leaf for leaf in leaves if isinstance(leaf, Top)).apply(func, *args, kwargs=kwargs or {})
