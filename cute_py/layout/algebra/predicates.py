"""Comparisons of int tuples that CuTe's kernels use to mask and to check their tiles."""

from __future__ import annotations

import functools
import operator
from typing import Any, overload

from cute_py.arithmetic import Bool, Int
from cute_py.errors import LayoutError
from cute_py.layout import sizes
from cute_py.layout.algebra.divide import logical_divide
from cute_py.layout.basis import is_vector
from cute_py.layout.composed import Shaped
from cute_py.layout.construct import Tiler
from cute_py.layout.integers.queries import known_equal, times
from cute_py.layout.layout import Layout
from cute_py.layout.tuples import IntTuple, as_int_tuple, ceil_div, profile_of, show


def elem_less(a: IntTuple, b: IntTuple) -> Bool:
    """Return whether each entry of `a` is less than that of `b`; in a kernel, at run time.

    >>> elem_less((3, 7), (4, 8)), elem_less((3, 8), (4, 8))
    (True, False)
    """
    a, b = (as_int_tuple(x.entries if is_vector(x) else x, "an entry") for x in (a, b))
    if type(a) is not tuple and type(b) is not tuple:
        return a < b
    if type(a) is not type(b) or len(a) != len(b):
        raise LayoutError(f"cannot compare {show(a)} with {show(b)}, which is nested otherwise")
    return functools.reduce(operator.and_, map(elem_less, a, b), True)


def weakly_congruent(a: object, b: object) -> bool:
    """Return whether `b` is nested like `a`, and perhaps further where `a` has integers.

    >>> weakly_congruent((1, 1), (4, (2, 3))), weakly_congruent((4, (2, 3)), (1, 1))
    (True, False)
    """
    a, b = profile_of(a), profile_of(b)
    if not isinstance(a, tuple | list):
        return True
    return isinstance(b, tuple | list) and len(a) == len(b) and all(map(weakly_congruent, a, b))


def evenly_divides(shape: Shaped, tiler: Tiler) -> bool:
    """Return whether tiles are known to cover a shape with no overhang.

    >>> evenly_divides((128, 96), (64, 32)), evenly_divides((128, 96), (64, 64))
    (True, False)
    """
    whole = Layout(sizes.shape(shape))
    return known_equal(sizes.size(logical_divide(whole, tiler)), sizes.size(whole))


@overload
def round_up(a: int, b: int) -> int: ...
@overload
def round_up(a: Int, b: IntTuple) -> Int: ...
@overload
def round_up(a: tuple[IntTuple, ...], b: IntTuple) -> tuple[Any, ...]: ...
def round_up(a: IntTuple, b: IntTuple) -> IntTuple:
    """Return `a` rounded up to a multiple of `b`, mode by mode. Missing multiples are 1.

    >>> round_up(100, 32), round_up((100, 7, 3), (32, 8))
    (128, (128, 8, 3))
    """
    a, b = as_int_tuple(a), as_int_tuple(b)
    if type(a) is not tuple and type(b) is not tuple:
        return times(ceil_div(a, b), b)
    if type(a) is not type(b) or len(b) > len(a):
        raise LayoutError(f"cannot round {show(a)} up to {show(b)}: give one multiple for a mode")
    return (*map(round_up, a, b), *a[len(b) :])
