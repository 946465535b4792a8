"""Every way to break one piece of a kernel's synchronisation.

A mutant is what one wrong line of source would give, so it changes all the copies that unrolling
and inlining made of one instruction of that line. Each copy is also deleted, or has its `pending`
raised, alone, which is harder to notice. `_subsets` has the exception for `init`. The changes
to atomics, and to the orders and scopes of fences, are in atomics.py.
"""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import cute_py as cute
from cute_py.atoms import ADDRESS_MASK
from cute_py.hardware import VECTOR_BYTES, WARP_SIZE, WARPGROUP_SIZE
from cute_py.ir import (
    Address,
    Call,
    Expr,
    Kernel,
    SharedBuffer,
    Statement,
    build,
    calls_in,
    constant,
    subexpressions,
    walk,
)
from cute_py.ir.passes.rewriting import map_bodies
from cute_py.pipeline import epilogue, fragments, loaders, mainloop, multistage
from tests.mutation import atomics

# By PTX rather than by family, so that new instructions and inline PTX are mutated too.
# `follow_previous` is left out: the compiler inserts it, so no line of source can get it wrong.
_SYNCHRONISES = re.compile(r"\b(m?bar(rier)?|membar)\.|\bfence\b|(wait|commit)_\w+")
_COUNTS = {"bytes": VECTOR_BYTES, "arrivals": 1, "threads": WARP_SIZE}  # operand: its smallest step
_STAGE_MODE = 2  # of a shared tensor (rows, columns, stage, ...)
_DESCRIPTOR_START = ADDRESS_MASK // VECTOR_BYTES


class Mutant(NamedTuple):
    """A change to some calls of a kernel."""

    kernel: Kernel
    calls: list[Call]
    source: str
    kind: str
    detail: str
    change: Callable[[Call], dict[Statement, list[Statement]]]
    """Gives the edits for one call: for some statements, those that take their places."""

    @property
    def key(self):
        """What names it however the file is edited elsewhere."""
        instruction = _instruction(self.kernel, self.calls[0])
        return self.source, instruction, f"{self.kind} {self.detail}".strip()

    def __str__(self):
        return f"{self.kernel.name} at {self.calls[0].line}: {self.key}"

    def build(self):
        """Return a copy of the kernel with the change made."""
        edits = {old: new for call in self.calls for old, new in self.change(call).items()}

        def rewrite(body):
            return [map_bodies(new, rewrite) for old in body for new in edits.get(old, [old])]

        return dataclasses.replace(self.kernel, body=rewrite(self.kernel.body))


def mutants_of(kernel):
    """Return the mutants of a lowered kernel."""
    sites = defaultdict(list)
    for call in walk(kernel.body):
        if isinstance(call, Call):
            sites[call.line, _instruction(kernel, call)].append(call)
    lines = sorted({line for line, _ in sites if line})
    found = []
    for (line, _), calls in sites.items():
        for kind, detail, change in _changes(kernel, calls[0]):
            for chosen, which in _subsets(calls, kind):
                described = f"{detail} {which}".strip()
                found.append(Mutant(kernel, chosen, _source(line, lines), kind, described, change))
    return found


def _subsets(calls, kind):
    """Yield the copies that each mutant of one kind changes, and the words for that choice."""
    if calls[0].instruction.family == "mbarrier_init":
        # Shifting all would only permute the ring, and deleting each would only pad the score.
        yield (calls[:1], "first copy") if kind == "barrier stage" else (calls, "")
        return
    yield calls, ""
    if kind in ("delete", "pending") and len(calls) > 1:
        for number, call in enumerate(calls, 1):
            yield [call], f"copy {number} of {len(calls)}"


def _instruction(kernel, call):
    """Return the family, with the operation and shared buffers that tell a line's uses apart."""
    words = [call.instruction.family]
    if call.instruction.family == "atomic":
        words.append(call.instruction.options["operation"])
    buffers = filter(None, map(_shared_buffer, call.operands.values()))
    return " ".join([*words, *map(kernel.name_of, buffers)])


def _source(line, lines):
    """Return the code of a line, numbered if an earlier one of `lines` has the same."""
    if line is None:
        return ""

    def code(line):
        return line.text.partition("  #")[0]

    number = [other for other in lines if code(other) == code(line)].index(line) + 1
    return code(line) if number == 1 else f"{code(line)} #{number}"


def _changes(kernel, call):
    """Yield the kind, the detail and the function of each change that applies to `call`."""
    yield from atomics.changes(kernel, call)
    if _SYNCHRONISES.search(call.instruction.ptx):
        yield "delete", "", lambda call: {call: []}
        if "pending" in call.instruction.options:
            yield "pending", "+1", _wait_for_less
        if "parity" in call.operands:
            yield "parity", "flipped", _on("parity", lambda x: _apply("xor", x, 1))
        for name in filter(call.operands.__contains__, _COUNTS):
            for step in (_COUNTS[name], -_COUNTS[name], *_forgotten_box(kernel, name)):
                yield name, f"{step:+}", _on(name, functools.partial(_apply, "add", b=step))
    for name, operand in call.operands.items():
        if buffer := _shared_buffer(operand):
            kind = "barrier stage" if name == "barrier" else "buffer stage"
            ring = _ring(kernel, call, buffer, kind)
            for step in (1, -1)[: ring[0] - 1]:
                detail = f"{step:+}" if name == "barrier" else f"of {name} {step:+}"
                yield kind, detail, _on(name, functools.partial(_shift, ring=ring, step=step))


def _forgotten_box(kernel, name):
    """Return the step by which a byte count leaves out a whole TMA copy, if there is one."""
    calls = (x for x in calls_in(kernel.body) if "map" in x.instruction.effects.reads)
    maps = [call.operands["map"] for call in calls]
    return [-maps[-1].format.box_bytes] if name == "bytes" and maps else []


def _on(name, function):
    """Return the change that applies `function` to one operand."""

    def change(call):
        operands = call.operands | {name: function(call.operands[name])}
        return {call: [dataclasses.replace(call, operands=operands)]}

    return change


def _wait_for_less(call):
    options = dict(call.instruction.options)
    options["pending"] += 1
    instruction = dataclasses.replace(call.instruction, options=options)
    return {call: [dataclasses.replace(call, instruction=instruction)]}


def _apply(operation, a, b):
    return build(operation, a, b if isinstance(b, Expr) else constant(b, a.dtype))


def _shared_buffer(operand):
    """Return the shared buffer that an address or a descriptor points into, or None."""
    parts = [operand.buffer] if isinstance(operand, Address) else []
    parts += subexpressions(operand, set()) if isinstance(operand, Expr) else []
    return next((part for part in parts if isinstance(part, SharedBuffer)), None)


def _ring(kernel, call, buffer, kind):
    """Return the number of a buffer's stages, and the bytes from one to the next."""
    size, layout = buffer.element.bytes, buffer.layout
    if kind == "barrier stage":
        return buffer.bytes // size, size
    if buffer.name == "partials":  # the collectives use two halves in turn
        return 2, buffer.bytes // 2
    file = call.line and call.line.file
    if (
        file in (x.__file__ for x in (loaders, multistage, mainloop))
        and buffer.element is cute.uint8
    ):
        # Plain bytes, which the epilogue reuses. With a square tile, A's ring and B's are halves.
        full = next((x for x in kernel.shared if kernel.name_of(x) == "full"), None)
        stages = full.bytes // full.element.bytes if full else _most_pending(kernel, "cp_async") + 2
        return stages, buffer.bytes // (2 * stages)
    if file in (epilogue.__file__, fragments.__file__) and buffer.element is not cute.uint8:
        buffers = _most_pending(kernel, "tma_store") + 1  # of each consumer
        return buffers, buffer.bytes // (buffers * (kernel.threads // WARPGROUP_SIZE - 1))
    layout = getattr(layout, "inner", layout)
    if layout is None or cute.rank(layout) <= _STAGE_MODE:
        return 1, 0
    mode = cute.coalesce(layout[_STAGE_MODE])
    return cute.size(mode), mode(1) * size


def _most_pending(kernel, copies):
    calls = (x.instruction for x in calls_in(kernel.body))
    return max((x.options["pending"] for x in calls if x.family == f"{copies}_wait"), default=0)


def _shift(operand, ring, step):
    """Return an address or a descriptor moved `step` stages round its ring."""
    buffer = _shared_buffer(operand)
    stages, stride = ring

    def distance(offset, unit):
        stage = _apply("mod", _apply("floordiv", offset, stride // unit), stages)
        moved = _apply("mod", _apply("add", stage, step % stages), stages)
        return _apply("mul", _apply("sub", moved, stage), stride // unit)

    if isinstance(operand, Address):
        offset = _apply("add", operand.offset, distance(operand.offset, operand.dtype.bytes))
        return dataclasses.replace(operand, offset=offset)
    start = _apply("floordiv", _apply("and", buffer, ADDRESS_MASK), VECTOR_BYTES)
    offset = _apply("sub", _apply("and", operand, _DESCRIPTOR_START), start)
    return _apply("add", operand, distance(offset, VECTOR_BYTES))
