"""Telling the tracer's refusals from the program's own exceptions.

Plain Python would not raise a refusal. A handler that caught one would send the trace down a path
that the program never takes, so the trace fails all the same.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import traceback
from collections.abc import Iterator

from cute_py.dsl import pytree
from cute_py.dsl.values import Value
from cute_py.errors import PACKAGE, CuteError, LayoutError, TraceError, on_error, setting
from cute_py.layout import Immutable, is_static
from cute_py.tensor import Arithmetic

_ALGEBRA = tuple(PACKAGE + folder + os.sep for folder in ("layout", "tensor"))
_CONVERSIONS = ("__bool__", "__int__", "__float__", "__index__", "__hash__")
_DEEPEST_CONVERSION = 8


@contextlib.contextmanager
def no_refusal_swallowed() -> Iterator[None]:
    """Raise the first refusal of this block that anything but cute_py itself has caught."""
    errors: dict[CuteError, bool] = {}

    def note(error: CuteError) -> None:
        frames = itertools.islice(traceback.walk_stack(sys._getframe()), _DEEPEST_CONVERSION)
        errors[error] = any(frame.f_code.co_name in _CONVERSIONS for frame, _ in frames)

    def raise_swallowed(escaping: Exception | None) -> None:
        for error, is_conversion in errors.items():
            if error is escaping:
                break
            if is_refusal(error) and _was_swallowed(error, is_conversion):
                error.add_note("It was caught, but Python would not have raised it.")
                raise error

    try:
        with setting(on_error, note):
            yield
    except Exception as error:
        raise_swallowed(error)  # a swallowed refusal may be the cause of this error
        raise
    else:
        raise_swallowed(None)
    finally:
        errors.clear()  # their tracebacks would keep the call's arrays alive


def _was_swallowed(error: CuteError, is_conversion: bool) -> bool:
    # A traceback starts at the frame that caught the error. If C code dropped the error, there is
    # no traceback, or it starts at the conversion method that the C code called.
    if error.__traceback__ is None:
        return is_conversion
    code = error.__traceback__.tb_frame.f_code
    return not code.co_filename.startswith(PACKAGE) or code.co_name in _CONVERSIONS


def is_refusal(error: BaseException | None) -> bool:
    """Return whether an error comes from tracing, and not from what the program computes."""
    if not isinstance(error, LayoutError):
        return isinstance(error, TraceError)
    # The algebra refuses what it cannot prove, which with run-time sizes may yet be true.
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    entry = next((x for x in frames if x.f_code.co_filename.startswith(_ALGEBRA)), None)
    operands = tuple(getattr(x, "layout", x) for x in entry.f_locals.values()) if entry else ()
    return any(
        isinstance(leaf, Value) or (isinstance(leaf, Immutable) and not is_static(leaf))
        for leaf in pytree.TUPLES.leaves(operands)
    )


def is_traced(value: object) -> bool:
    """Return whether a value is a traced number or a tensor, or a tuple or list that holds one."""
    return any(isinstance(leaf, Arithmetic) for leaf in pytree.PLAIN_SEQUENCES.leaves(value))


def call_with_traced_values(call: functools.partial[object]) -> object:
    """Call a library's function, and refuse if it only fails because some numbers are traced."""
    try:
        return call()
    except CuteError:
        raise
    except Exception as error:
        sequences = pytree.PLAIN_SEQUENCES
        args = sequences.map_leaves(call.args, _example_number)
        keywords = {k: sequences.map_leaves(v, _example_number) for k, v in call.keywords.items()}
        try:
            call.func(*args, **keywords)
        except type(error):  # it fails on Python's numbers too
            raise error from None
        except Exception:
            pass
        cause = error.__cause__ or error.__context__
        if isinstance(cause, TraceError):
            raise cause from None
        raise TraceError(
            f"`{getattr(call.func, '__name__', 'this function')}` cannot take a run-time value",
            "Use operators and `cute.math`. To make an argument static, annotate it with "
            "cute.Constexpr.",
        ) from error


def _example_number(leaf: object) -> object:
    if not isinstance(leaf, Value):
        return leaf
    return 1.0 if leaf.dtype.is_float else 1
