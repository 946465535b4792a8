"""Failing a trace whose refusal was caught, since Python would not have raised it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from cute_py.dsl.values import Value
from cute_py.errors import PACKAGE, CuteError, LayoutError, TraceError, on_error
from cute_py.layout import is_static
from cute_py.tensor import Arithmetic

_ALGEBRA = tuple(PACKAGE + folder + os.sep for folder in ("layout", "tensor"))
_CONVERSIONS = ("__bool__", "__int__", "__float__", "__index__", "__hash__")
_DEEPEST_CONVERSION = 8


@contextlib.contextmanager
def no_refusal_swallowed() -> Iterator[None]:
    """Raise the first refusal of this block that anything but cute_py itself has caught."""
    made: dict[CuteError, bool] = {}

    def note(error: CuteError) -> None:
        frames = itertools.islice(traceback.walk_stack(sys._getframe()), _DEEPEST_CONVERSION)
        made[error] = any(frame.f_code.co_name in _CONVERSIONS for frame, _ in frames)

    def raise_swallowed(escaping: Exception | None) -> None:
        for error, is_conversion in made.items():
            if error is escaping:
                break
            if is_refusal(error) and _was_swallowed(error, is_conversion):
                error.add_note("It was caught, but Python would not have raised it.")
                raise error

    token = on_error.set(note)
    try:
        yield
    except Exception as error:
        raise_swallowed(error)  # of which this one may only be a consequence
        raise
    else:
        raise_swallowed(None)
    finally:
        on_error.reset(token)
        made.clear()  # their tracebacks would keep the call's arrays alive


def _was_swallowed(error: CuteError, is_conversion: bool) -> bool:
    # A traceback starts at the frame that caught the error. C code that drops one leaves none, or
    # one that starts at the method that it called.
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
    given = entry.f_locals.values() if entry else ()
    return any(_holds_traced(getattr(x, "layout", x)) for x in given)


def _holds_traced(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_traced, value))
    return isinstance(value, Value) or (hasattr(type(value), "_parts") and not is_static(value))


def is_traced(value: Any) -> bool:
    """Return whether a value is a traced number or a tensor, or a tuple or list that holds one."""
    if type(value) in (tuple, list):
        return any(map(is_traced, value))
    return isinstance(value, Arithmetic)


def call_with_traced_values(call: functools.partial[Any]) -> Any:
    """Call a library's function, and refuse if it only fails because some numbers are traced."""
    try:
        return call()
    except CuteError:
        raise
    except Exception as error:
        keywords = {name: _with_numbers(value) for name, value in call.keywords.items()}
        try:
            call.func(*_with_numbers(call.args), **keywords)
        except type(error):
            raise error from None
        except Exception:
            pass
        if isinstance(error.__cause__ or error.__context__, TraceError):
            raise (error.__cause__ or error.__context__) from None  # type: ignore[misc]
        raise TraceError(
            f"`{getattr(call.func, '__name__', 'this function')}` cannot take a run-time value",
            "Use operators and `cute.math`. To make an argument static, annotate it with "
            "cute.Constexpr.",
        ) from error


def _with_numbers(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_with_numbers, value))
    if not isinstance(value, Value):
        return value
    return 1.0 if value.dtype.is_float else 1
