"""Sizes that are known only at run time, and arithmetic on them.

Equal formulas give one symbol, so two sizes that are the same object are proved equal. A symbol
adds no op to the graph until it is built.
"""

import contextlib
import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import tensorflow as tf

from ..._tensorflow.host import on_host


@dataclass(frozen=True, eq=False, repr=False)
class Symbol:
    formula: Callable[..., Any]
    parts: tuple[Any, ...]
    """What the formula is applied to: numbers, tensors of the graph, and earlier symbols."""
    number: int


Dim = int | Symbol
Fact = bool | Symbol


class Symbols:
    def __init__(self) -> None:
        self._made: dict[Hashable, Symbol] = {}
        self._members: dict[Symbol, frozenset[Symbol]] = {}
        self._built: dict[Symbol, Any] = {}

    def apply(self, formula: Callable[..., Any], *parts: Any) -> Symbol:
        named = (part.ref() if tf.is_tensor(part) else part for part in parts)
        return self._named((formula, *named), formula, parts)

    def evaluate(self, formula: Callable[..., Any], *parts: Dim) -> Dim:
        """The formula's value: a number if all the parts are. A formula of one part returns it."""
        if len(parts) == 1 or all(isinstance(part, int) for part in parts):
            result: Dim = formula(*parts)
            return result
        return self.apply(formula, *parts)

    def _named(self, name: Hashable, formula: Callable[..., Any], parts: Iterable[Any]) -> Symbol:
        if name not in self._made:
            self._made[name] = Symbol(formula, tuple(parts), len(self._made))
        return self._made[name]

    def entries(self, vector: tf.Tensor | Symbol, count: int) -> list[Dim]:
        unpacked = self.apply(_unpacked, vector, count)
        return [self.apply(operator.getitem, unpacked, at) for at in range(count)]

    def broadcast(self, dims: Iterable[Dim]) -> Dim:
        result: Dim = 1
        for dim in dims:
            result = self._broadcast(result, dim)
        return result

    def _broadcast(self, first: Dim, second: Dim) -> Dim:
        if isinstance(first, int):
            return second if first == 1 else first
        if isinstance(second, int):
            return first if second == 1 else second
        own, other = (self._members.get(dim, frozenset([dim])) for dim in (first, second))
        if own >= other or own <= other:
            return first if own >= other else second
        symbol = self._named(own | other, _broadcast, (first, second))
        self._members[symbol] = own | other
        return symbol

    def total(self, dims: Iterable[Dim]) -> Dim:
        terms = [dim for dim in dims if dim != 0]
        if all(isinstance(term, int) for term in terms):
            return sum(term for term in terms if isinstance(term, int))
        return terms[0] if len(terms) == 1 else self.apply(_total, *terms)

    def product(self, dims: Iterable[Dim]) -> Dim:
        parts = [part for dim in dims for part in _factors(dim)]
        number = math.prod(part for part in parts if isinstance(part, int))
        symbols = sorted((p for p in parts if isinstance(p, Symbol)), key=lambda p: p.number)
        if not symbols or not number:
            return number
        if number == 1 and len(symbols) == 1:
            return symbols[0]
        return self.apply(_product, number, *symbols)

    def quotient(self, whole: Dim, part: Dim) -> Dim:
        """Rounded down. It is of no use where `part` is 0, but does not fail there."""
        (number, *symbols), (divisor, *others) = _factors(whole), _factors(part)
        own, cancelled = Counter(symbols), Counter(others)
        if divisor and not number % divisor and cancelled <= own:
            return self.product([number // divisor, *(own - cancelled).elements()])
        if isinstance(whole, int) and isinstance(part, int):
            return whole // max(part, 1)
        return self.apply(_quotient, part, number, *symbols)

    def largest(self, dims: Iterable[Dim]) -> Dim:
        first, *others = dict.fromkeys(dims)
        return reduce(lambda most, dim: self.apply(tf.maximum, most, dim), others, first)

    def equal(self, first: Dim, second: Dim) -> Fact:
        if first is second or (isinstance(first, int) and isinstance(second, int)):
            return first == second
        return self._named((tf.equal, frozenset([first, second])), tf.equal, (first, second))

    def positive(self, dim: Dim) -> Fact:
        return dim > 0 if isinstance(dim, int) else self.apply(tf.greater, dim, 0)

    def either(self, first: Fact, second: Fact) -> Fact:
        if first is True or second is False:
            return first
        if second is True or first is False:
            return second
        return self.apply(tf.logical_or, first, second)

    def every(self, facts: Iterable[Fact]) -> Fact:
        unproved = dict.fromkeys(fact for fact in facts if fact is not True)
        if not unproved or False in unproved:
            return not unproved
        return self.apply(_every, *unproved)

    def choice(self, fact: Fact, if_so: Dim, if_not: Dim) -> Dim:
        if isinstance(fact, bool) or if_so == if_not:
            return if_not if fact is False else if_so
        return self.apply(tf.where, fact, if_so, if_not)

    def build(self, wanted: Any) -> Any:
        """A number stays one. A size becomes a scalar of int32 in the current graph."""
        if not isinstance(wanted, Symbol):
            return wanted
        missing, pending = set(), [wanted]
        while pending:
            if (symbol := pending.pop()) not in self._built and symbol not in missing:
                missing.add(symbol)
                pending += [part for part in symbol.parts if isinstance(part, Symbol)]
        for symbol in sorted(missing, key=lambda symbol: symbol.number):
            parts = (self._built[p] if isinstance(p, Symbol) else p for p in symbol.parts)
            with contextlib.nullcontext() if symbol.formula is tf.shape else on_host():
                self._built[symbol] = symbol.formula(*parts)
        return self._built[wanted]


def _factors(dim: Dim) -> tuple[Any, ...]:
    """A number, and then symbols."""
    if isinstance(dim, int):
        return (dim,)
    return dim.parts if dim.formula is _product else (1, dim)


def _unpacked(vector: tf.Tensor, count: int) -> list[tf.Tensor]:
    flat = vector if vector.shape.rank == 1 else tf.reshape(vector, [count])
    return list(tf.unstack(tf.cast(flat, tf.int32), count))


def _broadcast(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(first, 1), second, first)


def _total(*terms: Any) -> tf.Tensor:
    return reduce(operator.add, terms)


def _product(number: int, *factors: tf.Tensor) -> tf.Tensor:
    product = reduce(operator.mul, factors)
    return product if number == 1 else product * number


def _quotient(part: Any, number: int, *factors: tf.Tensor) -> tf.Tensor:
    divisor = max(part, 1) if isinstance(part, int) else tf.maximum(part, 1)
    if not factors or (number == 1 and len(factors) == 1):
        return (factors[0] if factors else number) // divisor
    # A tensor that is chunked may have more entries than int32 can count.
    whole = _product(number, *(tf.cast(factor, tf.int64) for factor in factors))
    return tf.cast(whole // tf.cast(divisor, tf.int64), tf.int32)


def _every(*facts: tf.Tensor) -> tf.Tensor:
    return facts[0] if len(facts) == 1 else tf.reduce_all(facts)
