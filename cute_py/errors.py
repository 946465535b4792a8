"""The exceptions, each of which points at a line of the user's code."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType, FunctionType, ModuleType
from typing import NamedTuple, TypeVar

from cute_py.code_cache import line_number

T = TypeVar("T")

PACKAGE = os.path.dirname(__file__) + os.sep
_PLUMBING = tuple(
    os.path.join(os.path.dirname(contextlib.__file__), f"{module}.py")
    for module in ("contextlib", "copy", "dataclasses", "functools", f"importlib{os.sep}__init__")
)
_INTERNAL = (PACKAGE, "<cute_py", "<frozen", *_PLUMBING)
STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SCRIPTS = os.path.join(sys.prefix, "Scripts" if os.name == "nt" else "bin", "")
_users_files: set[str] = set()
_kernel_packages: tuple[str, ...] = ()
_in_users_kernel = ContextVar("in_users_kernel", default=False)
on_error: ContextVar[Callable[[CuteError], None] | None] = ContextVar("on_error", default=None)
"""Told of each error that is made, so that a trace can find the refusals that were caught."""
_compiled_line: ContextVar[SourceLine | None] = ContextVar("compiled_line", default=None)


class SourceLine(NamedTuple):
    """A place in Python source."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self._cell() or os.path.basename(self.file)}:{self.number}"

    def _cell(self) -> str:
        """Return IPython's name for the file, such as "In[3]", if it is a cell."""
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)
        label_and_name = name_of and name_of(self.file)
        return label_and_name[1] if label_and_name else ""

    @property
    def text(self) -> str:
        """The code on that line, or "" if the source is not at hand."""
        return linecache.getline(self.file, self.number).strip()

    def warn(self, message: str) -> None:
        """Issue a RuntimeWarning that points at this line."""
        warnings.warn_explicit(message, RuntimeWarning, self.file, self.number)


def user_line(*, in_kernel: bool = False) -> SourceLine | None:
    """Return the innermost line of the user's on the call stack, or else of another library's.

    With `in_kernel`, the packages given to `note_kernel_package` count as user code, unless it is a
    user's kernel that calls them.
    """
    if line := _compiled_line.get():
        return line
    in_kernel = in_kernel and not _in_users_kernel.get()
    frame: FrameType | None = sys._getframe(1)
    fallback = None
    while frame is not None:
        file = frame.f_code.co_filename
        if in_kernel and file.startswith(_kernel_packages):
            return SourceLine(file, line_number(frame))
        generated = file == "<string>" and frame.f_code.co_name == "__init__"  # by `dataclass`
        if not (generated or file.startswith(_INTERNAL)):
            if file in _users_files or _is_users(frame):
                return SourceLine(file, line_number(frame))
            fallback = fallback or SourceLine(file, line_number(frame))
        frame = frame.f_back
    return fallback


def note_users_file(file: str) -> None:
    """Count the lines of a file as the user's, even if it is part of an installed package."""
    _users_files.add(file)


def note_kernel_package(init_file: str) -> None:
    """Register a package of ours whose kernels are written as a user's are. See `user_line`."""
    global _kernel_packages
    _kernel_packages += (os.path.dirname(init_file) + os.sep,)


def _is_users(frame: FrameType) -> bool:
    """Return whether code is not installed, or is written with cute_py."""
    file = frame.f_code.co_filename
    is_installed = file.startswith((STANDARD_LIBRARY, _SCRIPTS)) or _is_in_site(file)
    if is_installed and not any(map(_is_from_here, list(frame.f_globals.values()))):
        return False
    note_users_file(file)
    return True


def _is_in_site(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def _is_from_here(value: object) -> bool:
    """Return whether a value is one of cute_py's modules, functions or classes."""
    if issubclass(type(value), ModuleType):
        home = object.__getattribute__(value, "__dict__").get("__name__")  # a lazy one stays so
    else:
        home = issubclass(type(value), FunctionType | type) and getattr(value, "__module__", "")
    return str(home).partition(".")[0] == __package__


def direct_user_line(through: tuple[str, ...]) -> SourceLine | None:
    """Return the user's line if it called here by way of these paths of the package alone."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_INTERNAL):
            return SourceLine(file, line_number(frame))
        if file.startswith(PACKAGE) and not file.startswith(through, len(PACKAGE)):
            return None
        frame = frame.f_back
    return None


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Within this block, a context variable has `value`."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def tracing_kernel_of(file: str) -> contextlib.AbstractContextManager[None]:
    """Tell `user_line` where the kernel that is being traced was written."""
    return setting(_in_users_kernel, not file.startswith(PACKAGE))


def at_line(line: SourceLine | None) -> contextlib.AbstractContextManager[None]:
    """Make `user_line` give `line`, for a pass: the kernel's frames have left the stack by then."""
    return setting(_compiled_line, line)


class CuteError(Exception):
    r"""The base of every error: the `problem`, the `advice` that gives a way out, and the `line`.

    >>> import cute_py as cute
    >>> try:
    ...     cute.Layout((4, 8), (1,))
    ... except CuteError as error:
    ...     print(error.problem, error.advice, error.line.text, sep="\n")
    the shape (4,8) and the stride (1) are not nested alike
    Give one stride for each extent.
    cute.Layout((4, 8), (1,))
    """

    def __init__(self, problem: str, advice: str = "", line: SourceLine | None = None) -> None:
        self.problem = problem
        self.advice = advice
        self.line = line or user_line()
        super().__init__(problem, advice, self.line)
        if report := on_error.get():
            report(self)

    def __str__(self) -> str:
        parts = [f"{self.line}: {self.problem}" if self.line else self.problem]
        if self.line and self.line.text:
            parts.append(f"    {self.line.text}")
        if self.advice:
            parts.append(self.advice)
        return "\n".join(parts)


class LayoutError(CuteError):
    """A layout is malformed, or an operation on layouts or tensors has no right answer."""


class TraceError(CuteError):
    """A kernel or host function cannot be recorded as written."""


class ForeignOperandError(TraceError):
    """Another library's array or function is applied to one of cute_py's values."""


class CompileError(CuteError):
    """NVRTC is missing, or did not accept a kernel."""


class LaunchError(CuteError):
    """Arguments, a device or the driver do not allow a call or an exchange of tensors."""


class HostZeroDivisionError(LaunchError, ZeroDivisionError):
    """A host function divides by zero, which it may catch as in Python."""


class SimulationError(CuteError):
    """A kernel broke a rule of the hardware in the simulator."""


class OutOfBoundsError(SimulationError):
    """An access fell outside its tensor or allocation."""


class RaceError(SimulationError):
    """Two accesses conflict, and nothing orders them."""


class DeadlockError(SimulationError):
    """Every unfinished warp waits for something that will never happen."""


class UninitializedError(SimulationError):
    """Memory or a barrier was used before it was given a value."""
