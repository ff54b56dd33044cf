"""Sizes as expressions in the feeds' sizes, so that one plan serves a family of shapes.

A size in a trace is an int or an `Expr`. Planning always has one real shape at hand. Where it branches on a size, it
takes that shape's branch and notes a *guard*: the condition under which another shape would have gone the same way.
"""

from __future__ import annotations

import operator
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from math import prod
from typing import Any
from weakref import WeakValueDictionary

Number = Any  # an int, a float or an Expr
Monomial = tuple["Atom", ...]
Terms = dict[Monomial, int]

_unique: WeakValueDictionary[Any, Any] = WeakValueDictionary()
_unique_lock = threading.RLock()
_current: ContextVar[Assumptions] = ContextVar("assumptions")


class Atom:
    """A factor of a polynomial: a feed's size, or a function of sizes that no polynomial gives, such as `//`."""

    __slots__ = ("__weakref__", "arguments", "function", "order")

    def __init__(self, function: Callable[..., Any] | None, arguments: tuple[Number, ...]) -> None:
        self.function, self.arguments = function, arguments  # no function, and its index, for a feed's size
        # Atoms sort by what they are and not by when they were made, so that no plan depends on earlier ones.
        name = zlib.crc32(getattr(function, "__name__", "").encode())
        self.order = hash((name, *(it.order if type(it) is Expr else it for it in arguments)))


class Expr:
    """A polynomial in atoms, with whole coefficients.

    Equal polynomials are one object, and `==` tells only that: it is False for sizes that merely happen to agree. That
    suits passes, which then leave the calls as they are. `equal` compares the values, and so do `<` and `bool`.
    """

    __slots__ = ("__weakref__", "is_float", "order", "terms")

    def __init__(self, terms: Terms, is_float: bool) -> None:
        self.terms, self.is_float = terms, is_float
        self.order = hash(frozenset((_rank(monomial), factor) for monomial, factor in terms.items()))

    def __add__(self, other: Number) -> Number:
        return _add(self, other)

    def __mul__(self, other: Number) -> Number:
        return _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Number:
        return _multiply(self, -1)

    def __sub__(self, other: Number) -> Number:
        return _add(self, -other)

    def __rsub__(self, other: Number) -> Number:
        return _add(-self, other)

    def __floordiv__(self, other: Number) -> Number:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Number) -> Number:
        return _floor_divide(other, self)

    def __mod__(self, other: Number) -> Number:
        return divmod(self, other)[1]

    def __rmod__(self, other: Number) -> Number:
        return divmod(other, self)[1]

    def __divmod__(self, other: Number) -> tuple[Number, Number]:
        return _divide(self, other)

    def __rdivmod__(self, other: Number) -> tuple[Number, Number]:
        return _divide(other, self)

    def __truediv__(self, other: Number) -> Number:
        return apply(operator.truediv, self, other, is_float=True)

    def __rtruediv__(self, other: Number) -> Number:
        return apply(operator.truediv, other, self, is_float=True)

    def __ge__(self, other: Number) -> bool:
        return assumptions().holds(self - other, ">=")

    def __le__(self, other: Number) -> bool:
        return assumptions().holds(other - self, ">=")

    def __lt__(self, other: Number) -> bool:
        return not self >= other

    def __gt__(self, other: Number) -> bool:
        return not self <= other

    def __bool__(self) -> bool:
        return not assumptions().holds(self, "==")

    def __repr__(self) -> str:
        return " + ".join(_show_term(*term) for term in sorted(self.terms.items(), key=_term_rank, reverse=True))


def symbol(index: int) -> Number:
    """The size at this place among those that a run is given."""
    return _of_atom(None, (index,), False)


def apply(function: Callable[..., Any], *arguments: Number, is_float: bool = False) -> Number:
    """A function of sizes, which each new shape calls again. Its branches need no guards."""
    if any(type(argument) is Expr for argument in arguments):
        return _of_atom(function, arguments, is_float)
    return function(*arguments)


def varies(number: Number) -> bool:
    """Whether the number may differ between the shapes of one plan."""
    return type(number) is Expr


def equal(one: Number, two: Number) -> bool:
    """Whether two sizes have the same value."""
    if type(one) is not Expr and type(two) is not Expr:
        return bool(one == two)
    return one is two or assumptions().equal(one, two)


def _of_atom(function: Callable[..., Any] | None, arguments: tuple[Number, ...], is_float: bool) -> Number:
    with _unique_lock:
        if (atom := _unique.get((function, arguments))) is None:
            atom = _unique[function, arguments] = Atom(function, arguments)
    return _polynomial({(atom,): 1}, is_float)


def _polynomial(terms: Terms, is_float: bool = False) -> Number:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if terms.keys() <= {()}:
        return terms.get((), 0)
    key = frozenset(terms.items())
    with _unique_lock:
        if (found := _unique.get(key)) is None:
            found = _unique[key] = Expr(terms, is_float)
    return found


def _terms(number: Number) -> Terms:
    return number.terms if type(number) is Expr else {(): number}


def _is_float(number: Number) -> bool:
    return number.is_float if type(number) is Expr else isinstance(number, float)


def _rank(monomial: Monomial) -> tuple[int, ...]:
    return (len(monomial), *[atom.order for atom in monomial])


def _term_rank(term: tuple[Monomial, int]) -> tuple[int, ...]:
    return _rank(term[0])


@lru_cache(maxsize=4096, typed=True)
def _add(one: Expr, two: Number) -> Number:
    if one.is_float or _is_float(two):
        return apply(operator.add, one, two, is_float=True)  # rounding forbids reordering
    terms = dict(one.terms)
    for monomial, factor in _terms(two).items():
        terms[monomial] = terms.get(monomial, 0) + factor
    return _polynomial(terms)


@lru_cache(maxsize=4096, typed=True)
def _multiply(one: Expr, two: Number) -> Number:
    if one.is_float or _is_float(two):
        return apply(operator.mul, one, two, is_float=True)
    terms: Terms = {}
    for first, factor in one.terms.items():
        for second, other in _terms(two).items():
            monomial = tuple(sorted(first + second, key=_order, reverse=True)) if second else first
            terms[monomial] = terms.get(monomial, 0) + factor * other
    return _polynomial(terms)


_order = operator.attrgetter("order")


def _divide(dividend: Number, divisor: Number) -> tuple[Number, Number]:
    quotient = _floor_divide(dividend, divisor)
    if _is_float(quotient):
        return quotient, apply(operator.mod, dividend, divisor, is_float=True)
    return quotient, dividend - quotient * divisor


def _floor_divide(dividend: Number, divisor: Number) -> Number:
    if _is_float(dividend) or _is_float(divisor):
        return apply(operator.floordiv, dividend, divisor, is_float=True)
    quotient, rest = _long_division(dividend, divisor)
    if type(rest) is int and rest == 0:
        return quotient
    if type(divisor) is Expr and -divisor <= rest < divisor:  # as when an offset is split into a row and a column
        return quotient if rest >= 0 else quotient - 1
    return quotient + apply(operator.floordiv, rest, divisor)


@lru_cache(maxsize=1024)
def _long_division(dividend: Number, divisor: Number) -> tuple[Number, Number]:
    """Two polynomials for which `dividend = quotient * divisor + rest`, with as little as can be in the rest."""
    leading, scale = max(_terms(divisor).items(), key=_term_rank)
    quotient = rest = 0
    while type(dividend) is Expr or dividend:
        monomial, factor = max(_terms(dividend).items(), key=_term_rank)
        if (atoms := _without(monomial, leading)) is not None:
            part = _polynomial({atoms: factor // scale})
            quotient, dividend, factor = quotient + part, dividend - part * divisor, factor % scale
        left = _polynomial({monomial: factor})
        rest, dividend = rest + left, dividend - left
    return quotient, rest


def _without(monomial: Monomial, factors: Sequence[Atom]) -> Monomial | None:
    """The monomial over the factors, or None if it lacks one."""
    atoms = list(monomial)
    for atom in factors:
        if atom not in atoms:
            return None
        atoms.remove(atom)
    return tuple(atoms)


def _show_term(monomial: Monomial, factor: int) -> str:
    names = [
        f"s{atom.arguments[0]}" if atom.function is None else f"{atom.function.__name__}{atom.arguments}"
        for atom in monomial
    ]
    return "*".join(names if factor == 1 and names else [str(factor), *names])


class Sizes:
    """The values of all expressions for one shape."""

    def __init__(self, given: Sequence[int]) -> None:
        self.given = tuple(given)
        self._values: dict[Expr | Atom, Any] = {}

    def value(self, number: Number) -> Any:
        if type(number) is not Expr:
            return number
        if (found := self._values.get(number)) is None:
            for monomial, factor in number.terms.items():
                term = prod(map(self._atom_value, monomial), start=factor)
                found = term if found is None else found + term
            self._values[number] = found
        return found

    def _atom_value(self, atom: Atom) -> Any:
        if atom.function is None:
            return self.given[atom.arguments[0]]
        if atom not in self._values:
            self._values[atom] = atom.function(*map(self.value, atom.arguments))
        return self._values[atom]


class Assumptions(Sizes):
    """The shape that a plan is being made for, and the guards that another shape must pass to share the plan."""

    def __init__(self, given: Sequence[int]) -> None:
        super().__init__(given)
        self.guards: dict[tuple[Expr, str], bool] = {}  # an expression, how it is compared with 0, and the answer
        self.is_learning = True  # whether an equality still simplifies expressions, as it does during recording
        self.known: dict[Atom, Number] = {}  # what equalities have shown atoms to be
        # Planning asks the same things over and over.
        self._simplified: dict[Expr, Number] = {}
        self._axes: dict[Number, Number] = {}
        self.wrapped: dict[Expr, Any] = {}  # each expression as recorded code sees it

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def holds(self, number: Number, relation: str) -> bool:
        """Whether `number >= 0`, or `number == 0`."""
        if type(number) is not Expr:
            return bool(number >= 0 if relation == ">=" else number == 0)
        if (answer := self.guards.get((number, relation))) is None:
            answer = self.guards[number, relation] = self.holds(self.value(number), relation)
        return answer

    def equal(self, one: Number, two: Number) -> bool:
        difference = self.simplified(one) - self.simplified(two)
        answer = self.holds(difference, "==")
        if answer and self.is_learning and type(difference) is Expr and not difference.is_float:
            self._learn(difference)
        return answer

    def fixed(self, number: Number) -> Any:
        """The number's value, to which the plan is now tied."""
        if type(number) is not Expr:
            return number
        value = self.value(number)
        self.equal(number, value)
        return value

    def axis(self, size: Number) -> Number:
        """The size of a tensor's axis. A 0 or a 1 becomes a constant, since views and kernels treat those apart."""
        if type(size) is not Expr:
            return size
        size = self.simplified(size)
        if size not in self._axes:
            self._axes[size] = size if size >= 2 else self.fixed(size)
        return self._axes[size]

    def simplified(self, number: Number) -> Number:
        """The number with all that is known put in."""
        if type(number) is not Expr or not self.known:
            return number
        if (found := self._simplified.get(number)) is None:
            factors = {atom: self._simplified_atom(atom, number) for monomial in number.terms for atom in monomial}
            if number.terms == {(*factors,): 1} and len(factors) == 1:  # its value need not be a whole number
                (found,) = factors.values()
            else:
                found = 0
                for monomial, factor in number.terms.items():
                    found += prod([factors[atom] for atom in monomial], start=factor)
            self._simplified[number] = found
        return found

    def _simplified_atom(self, atom: Atom, within: Expr) -> Number:
        if atom in self.known:
            return self.simplified(self.known[atom])
        arguments = tuple(map(self.simplified, atom.arguments))
        if atom.function is None or arguments == atom.arguments:
            return _polynomial({(atom,): 1}, within.is_float)
        if atom.function is operator.floordiv:
            return self.simplified(arguments[0] // arguments[1])
        return self.simplified(apply(atom.function, *arguments, is_float=within.is_float))

    def _learn(self, zero: Expr) -> None:
        """Solve `zero = 0` for an atom. If it fixes a product of atoms instead, as a weight's shape does, fix each."""
        for atom in _atoms(zero):  # factors that every term has
            if all(atom in monomial for monomial in zero.terms) and len(zero.terms) > 1:
                factor = _polynomial({(atom,): 1})
                if factor:
                    return self._learn(zero // factor)
        inner = {inside for atom in _atoms(zero) for argument in atom.arguments for inside in _all_atoms(argument)}
        # Later feeds give way to earlier ones, so that a backward comes to speak in its forward's sizes.
        for atom in sorted(_atoms(zero), key=lambda atom: -atom.arguments[0] if atom.function is None else 1):
            if (scale := zero.terms.get((atom,))) and atom not in inner:
                solution, rest = _long_division(_polynomial({(atom,): scale}) - zero, scale)
                if rest == 0 and atom not in _atoms(solution):
                    self.known[atom] = solution
                    return self._simplified.clear()
        if len({factor > 0 for monomial, factor in zero.terms.items() if monomial}) == 1:
            for atom in _atoms(zero):
                self.fixed(_polynomial({(atom,): 1}))


def _atoms(number: Number) -> list[Atom]:
    return sorted({atom for monomial in _terms(number) for atom in monomial}, key=_order)


def _all_atoms(number: Number) -> Iterator[Atom]:
    """The number's atoms, and those inside them."""
    for atom in _atoms(number):
        yield atom
        for argument in atom.arguments:
            yield from _all_atoms(argument)


def assumptions() -> Assumptions:
    """Those of the plan that this thread is making."""
    return _current.get()


def is_active(sizes: Sizes) -> bool:
    return _current.get(None) is sizes
