"""What users write in an epilogue: pairs of columns, and reductions.

They are tuples, so that they pass through run-time branches. A tuple's own operators would
concatenate them, or compare them in silence, so each is replaced.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import cute_py as cute
from cute_py.pickles import reduced

Function = Callable[..., Any]


class _Columns(NamedTuple):
    even: cute.Scalar
    odd: cute.Scalar


def _on_both(operation: Function) -> tuple[Function, Function]:
    """Return an operator of pairs, and its reflected form."""

    def apply(left: object, right: object) -> Pair:
        operands = (x if isinstance(x, Pair) else (x, x) for x in (left, right))
        return Pair(*map(operation, *operands))

    return apply, lambda right, left: apply(left, right)


class Pair(_Columns):
    """The numbers `.even` and `.odd` of the columns 2j and 2j + 1. See `Pairwise`.

    `+`, `-`, `*` and `/` work on both, with another pair or a number.
    """

    __slots__ = ()
    __add__, __radd__ = _on_both(operator.add)
    __sub__, __rsub__ = _on_both(operator.sub)
    __mul__, __rmul__ = _on_both(operator.mul)
    __truediv__, __rtruediv__ = _on_both(operator.truediv)

    def __neg__(self) -> Pair:
        return Pair(-self.even, -self.odd)

    def _refuse(self, *_: object) -> NoReturn:
        raise cute.TraceError(
            "a `Pair` has the numbers of two columns, so it cannot be tested or compared",
            "Use its `.even` and `.odd`. An input with N / 2 columns, or one, comes as a number.",
        )

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __hash__ = _Columns.__hash__


@dataclass(frozen=True)
class Pairwise:
    """Marks an epilogue that gets the sums of two neighbouring columns, as a `Pair`.

    An input with all N columns comes as a `Pair` too, and one with N / 2 or 1 as a number. A
    returned `Pair` gives a result of N columns, and a number one of N / 2.

    >>> import numpy as np
    >>> @cute.Pairwise
    ... def turn(sums):
    ...     return cute.Pair(-sums.odd, sums.even), sums.even * sums.odd
    >>> cute.matmul(np.ones((1, 1)), np.array([[1.0, 2, 3, 4]]), epilogue=turn)
    (array([[-2.,  1., -4.,  3.]]), array([[ 2., 12.]]))
    """

    function: Function

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    def __get__(self, instance: object, owner: type | None = None) -> Pairwise:
        """Bind a method, as a function does."""
        return self if instance is None else Pairwise(MethodType(self.function, instance))

    def __reduce__(self) -> tuple[Function, tuple[object, ...]]:
        """Where it has taken its function's name, it is pickled by that name."""
        with contextlib.suppress(AttributeError, ValueError):
            name = f"{self.function.__module__}:{self.function.__qualname__}"
            if pkgutil.resolve_name(name) is self:
                return pkgutil.resolve_name, (name,)
        return reduced("Pairwise", (self.function,))


def unwrapped(epilogue: Function | None) -> Function | None:
    """Return an epilogue with its mark outermost, if that is inside a `functools.partial`."""
    if isinstance(epilogue, functools.partial) and isinstance(epilogue.func, Pairwise):
        inner = epilogue.func.function
        return Pairwise(functools.partial(inner, *epilogue.args, **epilogue.keywords))
    return epilogue


class _Reduced(NamedTuple):
    value: cute.Scalar | Pair
    op: str = "sum"


class Reduction(_Reduced):
    __slots__ = ()

    def _refuse(self, *_: object) -> NoReturn:
        raise cute.TraceError(
            "a reduction is finished after the kernel, so an epilogue can only return it",
            "Do the arithmetic inside, as in `cute.RowReduction(x * x / n)`, or on the result.",
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __neg__ = __bool__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


class RowReduction(Reduction):
    """An epilogue's result with one number for each row: the "sum", "max" or "min" of `value`.

    >>> import numpy as np
    >>> both = lambda x: (cute.RowReduction(x * x), cute.ColumnReduction(x, "max"))
    >>> cute.matmul(np.eye(2), np.array([[1.0, 2], [3, 0]]), epilogue=both)
    (array([5., 9.]), array([3., 2.]))
    """

    __slots__ = ()


class ColumnReduction(Reduction):
    """Like `RowReduction`, with one number for each column."""

    __slots__ = ()
