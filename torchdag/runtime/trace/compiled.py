"""Expressions in sizes as straight-line Python, which is many times quicker to run than walking them."""

from collections.abc import Callable, Mapping, Sequence
from math import gcd
from typing import Any

from torchdag.runtime.trace.sizes import Atom, Expr


def compile_guards(guards: Mapping[tuple[Expr, str], bool]) -> Callable[[Sequence[int]], bool]:
    """A function that tells whether sizes pass. It keeps the guards' order, as one may protect the next's division."""
    source = _Source()
    for number, relation, answer in _tightest(guards):
        condition = f"{source.text(number)} {relation} 0"
        source.lines.append(f"if {'not ' if answer else ''}{condition}: return False")
    return source.function("True")


def _tightest(guards: Mapping[tuple[Expr, str], bool]) -> list[tuple[Expr, str, bool]]:
    """Most guards bound a multiple of the same few sums. Of those on one side of a sum, only the nearest counts."""
    nearest: dict[Any, tuple[float, tuple[Expr, str, bool]]] = {}
    for (number, relation), answer in guards.items():
        key: Any = number, relation
        slack = 0
        if relation == ">=" and not number.is_float:
            # As `sum + slack >= 0`, where the sum's factors have no common divisor.
            sign, constant = 1 if answer else -1, number.terms.get((), 0)
            terms = {monomial: sign * factor for monomial, factor in number.terms.items() if monomial}
            divisor = gcd(*terms.values())
            key = frozenset((monomial, factor // divisor) for monomial, factor in terms.items())
            slack = (constant if answer else -constant - 1) // divisor
        if key not in nearest or slack < nearest[key][0]:
            nearest[key] = slack, (number, relation, answer)
    return [guard for _, guard in nearest.values()]


def compile_values(values: Any) -> Callable[[Sequence[int]], Any]:
    """A function from sizes to these nested lists and tuples, with numbers in place of the expressions."""
    source = _Source()
    return source.function(source.text(values))


class _Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._variables: dict[Expr | Atom, str] = {}
        self._globals: dict[str, Any] = {}

    def function(self, result: str) -> Callable[[Sequence[int]], Any]:
        body = "".join(f" {line}\n" for line in self.lines)
        exec(f"def function(given):\n{body} return {result}", self._globals)
        return self._globals.pop("function")

    def text(self, value: Any) -> str:
        """Code for a value. Only whole numbers are written out; all other objects are passed by name."""
        if type(value) is int:
            return str(value)
        if type(value) in (list, tuple):
            items = "".join(f"{self.text(item)}," for item in value)
            return f"[{items}]" if type(value) is list else f"({items})"
        if type(value) not in (Expr, Atom):
            self._globals[name := f"g{len(self._globals)}"] = value
            return name
        if value not in self._variables:
            code = self._atom(value) if type(value) is Atom else self._polynomial(value)
            self._variables[value] = code if code.isidentifier() else f"v{len(self._variables)}"
            if not code.isidentifier():
                self.lines.append(f"{self._variables[value]} = {code}")
        return self._variables[value]

    def _atom(self, atom: Atom) -> str:
        if atom.function is None:
            return f"given[{atom.arguments[0]}]"
        return f"{self.text(atom.function)}({','.join(map(self.text, atom.arguments))})"

    def _polynomial(self, number: Expr) -> str:
        terms = []
        for monomial, factor in number.terms.items():
            names = [self.text(atom) for atom in monomial]
            terms.append("*".join(names if factor == 1 and names else [str(factor), *names]))
        return "+".join(terms)
