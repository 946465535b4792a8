"""The recording in progress: its target, its statements, its shared memory and its size limit."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from cute_py import ir
from cute_py.atoms import Instruction
from cute_py.dsl.exact_integers import ExactIntegers
from cute_py.dsl.frames import advice_on_run_time_values
from cute_py.errors import SimulationError, SourceLine, TraceError, setting, user_line
from cute_py.hardware import Target, as_arch, max_shared_bytes
from cute_py.ir.analysis import Uniformity, check_written
from cute_py.ir.passes import fit_scopes
from cute_py.layout import round_up
from cute_py.tensor import DType, float32

MAX_STEPS = 75_000
"""Statements and operators in all: two seconds of tracing. A ready kernel has under 5,000."""
_SAMPLE = 10_000  # a loop that has taken fewer steps may still be about to `break`
_MARGIN = 2  # later iterations may do less, as in a triangular loop nest

T = TypeVar("T")


class Marking(NamedTuple):
    """What a kernel's timeline follows: a lane of each warp, and some regions."""

    lane: int
    regions: frozenset[str] | None
    detail: bool

    def includes(self, name: str, is_detail: bool) -> bool:
        return (self.detail or not is_detail) if self.regions is None else name in self.regions


class Settings(NamedTuple):
    """What `with` blocks round a call have chosen for its trace. It is part of each cache key."""

    arch: str | None = None
    marking: Marking | None = None


_DEFAULTS = Settings()
active: ContextVar[Trace | None] = ContextVar("active_trace", default=None)
chosen_settings: ContextVar[Settings | None] = ContextVar("chosen_settings", default=None)
"""None stands for the defaults, since a repeated call hashes that faster."""


def settings() -> Settings:
    """Return the settings in force."""
    return chosen_settings.get() or _DEFAULTS


@contextlib.contextmanager
def changed_settings(change: Callable[[Settings], Settings]) -> Iterator[None]:
    """Within this block, the settings are what `change` makes of those round it."""
    changed = change(settings())
    with setting(chosen_settings, None if changed == _DEFAULTS else changed):
        yield


class JumpsMayLeave:
    """A context manager whose exit code a run-time jump may skip, since a pass makes up for it."""


class TraceAgain(BaseException):
    """Abandons a trace that has added to its `widened`."""


class UnrollBudget:
    """Counts the steps that a trace has taken."""

    def __init__(self) -> None:
        self.steps = 0

    def spend(self) -> None:
        """Count a statement or an operator."""
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise _too_long()

    def forecast(self, start: int, done: int, items: Iterator[object]) -> None:
        """Refuse a loop that began at step `start`, if its `done` iterations predict too many."""
        spent = self.steps - start
        if spent > _SAMPLE and spent * operator.length_hint(items) > _MARGIN * MAX_STEPS * done:
            raise _too_long()


def _too_long() -> TraceError:
    return TraceError(
        f"this kernel unrolls into more than {MAX_STEPS:,} operations",
        "Loop with `for ... in cute.range(...)`, which stays a loop, or work on whole tensors.",
    )


class Trace:
    """A function being run on traced values: a host function or a kernel."""

    is_host = False

    def __init__(self, target: Target, index_type: DType) -> None:
        self.target = target
        self.arch = target.arch
        self.index_type = index_type
        self.float_type = float32
        """The type of a float that no operand gives one."""
        self.marking: Marking | None = None
        """None unless its kernels write a timeline."""
        self.is_printing = False
        """Whether the f-strings being formatted go straight to `print` or to a log."""

    def activated(self) -> contextlib.AbstractContextManager[None]:
        return setting(active, self)

    def example(self, expr: ir.Expr) -> float | None:
        """Return the value of `expr` in the call being traced, or None if that is not known."""
        raise NotImplementedError

    def specialise(self, expr: ir.Expr) -> float:
        """Return the value of `expr` as a Python number that the trace may depend on."""
        raise NotImplementedError

    def require(self, condition: ir.Expr, message: str, *values: ir.Expr) -> None:
        """Have `condition` checked when the program runs. Each `{}` shows one of `values`."""
        raise NotImplementedError

    def enforce(self, condition: ir.Expr, message: str, *values: ir.Expr) -> None:
        """Like `require`, but a GPU checks it too."""
        self.require(condition, message, *values)

    def compute(self, name: str, args: list[ir.Expr], is_python: bool) -> ir.Expr:
        """Apply an operator to int32s or int64s. If they stand for Python's, it must not wrap."""
        return ir.integer_operation(name, *args)


class KernelTrace(Trace):
    """The recorder of one kernel's statements."""

    def __init__(self, kernel: ir.Kernel, host: Trace) -> None:
        super().__init__(host.target._replace(arch=kernel.arch), host.index_type)
        self.kernel = kernel
        self.marking = host.marking
        self.body = kernel.body
        self.prologue = self.place()
        self.examples: dict[ir.Expr, float | None] = {}
        self.finishers: list[Callable[[], None]] = []
        """What runs when the kernel's function has returned, and may record more."""
        self.recorded = 0
        self.budget = UnrollBudget()
        self.integers = ExactIntegers(self.place)
        self.call_depth = 0
        self.handlers = 0
        """How many `try` blocks with an `except` are round this point."""
        self.abandoned: list[BaseException] = []
        self._refusal: TraceError | None = None
        self.loop_starts: list[int] = []
        """When each run-time loop round this point began, on the clock of `now`."""
        self.assumed_uniform: set[ir.Expr] = set()
        self.phi_results: dict[int, object] = {}
        """The objects that came out of a phi, by `id`."""
        self.singletons: dict[object, Any] = {}
        self.knows_block = False
        """Whether the function has asked for the block's size, or for a thread's place in it."""
        self.widened: dict[Hashable, Callable[[object], object]] = {}
        """By loop and name: how a number starts that an earlier trace found to become a tile."""

    def example(self, expr: ir.Expr) -> float | None:
        return self.examples.get(expr)

    def specialise(self, expr: ir.Expr) -> float:
        problem = f"this {expr.dtype} is only known when the kernel runs, but Python needs it now"
        raise TraceError(problem, advice_on_run_time_values())

    def require(
        self,
        condition: ir.Expr,
        message: str,
        *values: ir.Expr,
        error: type[SimulationError] = SimulationError,
    ) -> None:
        if condition is not ir.TRUE:
            self.record(ir.Check(condition, message, values, error))

    def enforce(self, condition: ir.Expr, message: str, *values: ir.Expr) -> None:
        if condition is not ir.TRUE:
            text = message.replace("{}", "its value")
            self.record(ir.Assert(condition, message, values, text=text))

    def compute(self, name: str, args: list[ir.Expr], is_python: bool) -> ir.Expr:
        return self.integers.compute(name, args) if is_python else ir.integer_operation(name, *args)

    def record(self, statement: ir.Statement) -> None:
        statement.line = statement.line or user_line(in_kernel=True)
        self.body.append(statement)
        self.recorded += 1
        self.budget.spend()

    def place(self) -> list[ir.Statement]:
        """Return a list whose statements, added at any time, run at this point."""
        group = ir.Group([])
        self.body.append(group)
        return group.body

    @contextlib.contextmanager
    def recording(self, body: list[ir.Statement]) -> Iterator[None]:
        outer, self.body = self.body, body
        try:
            yield
        finally:
            self.body = outer

    def only_if(self, condition: ir.Expr) -> contextlib.AbstractContextManager[None]:
        """Record statements that run where `condition` holds, and that leave no values behind."""
        if condition is ir.TRUE:
            return contextlib.nullcontext()
        statement = ir.If(condition, [], [])
        self.record(statement)
        return self.recording(statement.then)

    def abandon(self, error: BaseException) -> None:
        """Note that `error` leaves run-time control flow half recorded, in case it is caught."""
        self._refusal = TraceError(
            f"a {type(error).__name__} is raised under run-time control flow and caught outside it",
            "A kernel has no exceptions. Set a flag, or catch it inside the branch or loop.",
        )
        self.abandoned.append(error)

    def run_finishers(self) -> None:
        """Record and check what had to wait until the kernel's function returned."""
        if self._refusal:
            raise self._refusal from self.abandoned[-1]
        for finisher in self.finishers:
            finisher()
        self.finishers.clear()

    def finish(self) -> None:
        """Complete a kernel that has only thread-level statements."""
        self.run_finishers()
        fit_scopes(self.kernel)
        check_written(self.kernel)

    def uniformity(self) -> Uniformity:
        """Return the uniformity analysis of the kernel, once that is complete."""
        return Uniformity(self.kernel, self.assumed_uniform)

    def once(self, key: object, make: Callable[[], T]) -> T:
        """Return what `make` gave for `key`; the first time, record it at the kernel's start."""
        if key not in self.singletons:
            with self.recording(self.prologue):
                self.singletons[key] = make()
        result: T = self.singletons[key]
        return result

    def call(
        self, instruction: Instruction, guard: ir.Expr = ir.TRUE, /, **operands: ir.Operand
    ) -> None:
        """Record `instruction`, for the threads in which `guard` holds."""
        if not instruction.requires.met_by(self.arch):
            raise TraceError(
                f"{instruction.family} needs {instruction.requires}, but the target is {self.arch}",
                "Use another instruction, or pick the target with `with cute.target(...)`.",
            )
        if guard is not ir.FALSE or instruction.outputs:
            self.record(ir.Call(instruction, operands, None if guard is ir.TRUE else guard))

    def declare(self, name: str, dtype: DType, size: int | None = None) -> ir.Registers:
        """Return new registers: one variable, or an array of `size`."""
        registers = ir.Registers(name, dtype, size)
        self.record(ir.Declare(registers))
        return registers

    def read(
        self, registers: ir.Registers, index: ir.Expr | None = None, facts: ir.Facts | None = None
    ) -> ir.Symbol:
        """Return a snapshot of a variable or an element."""
        name = f"{registers.name}_now" if index is None else "t"
        result = ir.Symbol(name, registers.dtype, facts)
        self.record(ir.Read(result, registers, index))
        return result


def in_kernel() -> bool:
    """Return whether a kernel is being traced, and not a host function or plain Python.

    >>> in_kernel()
    False
    """
    return isinstance(active.get(), KernelTrace)


def kernel_trace(what: str = "this") -> KernelTrace:
    """Return the kernel being traced, which `what` needs."""
    trace = active.get()
    if not isinstance(trace, KernelTrace):
        raise TraceError(
            f"{what} only works inside a kernel",
            "Use it in a @cute.kernel function, and start that with `.launch(...)`.",
        )
    return trace


def source_line() -> SourceLine | None:
    """Return the file and number of the line that is being traced, as an error would name it.

    >>> source_line().number
    1
    """
    return user_line()


def at_kernel_end(function: Callable[[], None]) -> None:
    """Call `function` once the kernel being traced has returned, as to check that work is done.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def nested():
    ...     for _ in cute.range(4):
    ...         depth = cute.loop_depth()
    ...         cute.at_kernel_end(lambda depth=depth: print("traced at depth", depth))
    >>> nested.launch(grid=1, block=1)
    traced at depth 1
    """
    kernel_trace("cute.at_kernel_end").finishers.append(function)


def any_trace(what: str) -> Trace:
    """Return the kernel or host function being traced, which `what` needs."""
    trace = active.get()
    if trace is None:
        raise TraceError(f"{what} only works inside a @cute.jit or @cute.kernel function")
    return trace


def target(arch: str) -> contextlib.AbstractContextManager[None]:
    """Within this block, trace for `arch` instead of the tensors' GPU, or sm_90a on the CPU."""
    known = as_arch(arch)
    return changed_settings(lambda outer: outer._replace(arch=known))


def allocate_shared(name: str, dtype: DType, count: int, alignment: int) -> ir.SharedBuffer:
    """Return a new part of the block's shared memory. It lasts for the whole kernel."""
    kernel = kernel_trace("shared memory").kernel
    start = round_up(kernel.shared_bytes, alignment)
    buffer = ir.SharedBuffer(name, dtype, start, dtype.bytes_of(count), alignment)
    if start + buffer.bytes > max_shared_bytes(kernel.arch):
        raise TraceError(
            f"the kernel now needs {start + buffer.bytes} bytes of shared memory, but a block on "
            f"{kernel.arch} has at most {max_shared_bytes(kernel.arch)}",
            "Use smaller tiles or fewer stages.",
        )
    kernel.shared.append(buffer)
    return buffer
