"""`ldmatrix` and `stmatrix`: a warp moves 8×8 matrices between shared memory and MMA fragments."""

from __future__ import annotations

import functools
from typing import Any

from cute_py.atoms.copy.atom import CopyAtom, one_of
from cute_py.atoms.instruction import Effects, Instruction
from cute_py.atoms.lowering import (
    Builder,
    CopyOperands,
    TensorSlice,
)
from cute_py.errors import LayoutError
from cute_py.hardware import FEATURES, REGISTER_BITS, WARP_SIZE, Space
from cute_py.layout import Layout, size, upcast
from cute_py.tensor import DType, as_dtype

_COUNTS = (1, 2, 4)


class MatrixCopyAtom(CopyAtom):
    """An `ldmatrix` or an `stmatrix`: each lane passes a row's `address`, and holds a `value`."""

    def _issue(
        self, builder: Builder, instruction: Instruction, operands: CopyOperands, steps: int
    ) -> None:
        source, destination, _, _ = operands
        loads = source.engine.space is Space.SHARED
        shared, held = (source, destination) if loads else (destination, source)
        row = size(self.layout_src if loads else self.layout_dst, 1)
        builder.check_indices(shared, held)
        registers = builder.packed(held, self.values, with_values=not loads)
        with builder.for_each(steps) as step:
            value = TensorSlice(registers, step * self.values, self.values)
            builder.issue(instruction, value=value, address=TensorSlice(shared, step * row))
        if loads and registers is not held:
            held.store(registers)


def ldmatrix(dtype: Any, count: int = 4, transpose: bool = False) -> CopyAtom:
    """Return the atom that loads `count` matrices, each of eight rows of 16 bytes.

    >>> ldmatrix("bf16", transpose=True)
    CopyAtom(SM75_U16x8_LDSM_T, bfloat16)
    """
    count = one_of(_COUNTS, count, "ldmatrix moves {} matrices")
    return _atom(as_dtype(dtype), count, bool(transpose), loads=True)


def stmatrix(dtype: Any, count: int = 4, transpose: bool = False) -> CopyAtom:
    """Return the atom that stores `count` matrices, each of eight rows of 16 bytes.

    >>> stmatrix("f16", count=2)
    CopyAtom(SM90_U32x2_STSM_N, float16)
    """
    count = one_of(_COUNTS, count, "stmatrix moves {} matrices")
    return _atom(as_dtype(dtype), count, bool(transpose), loads=False)


@functools.cache
def _atom(dtype: DType, count: int, transpose: bool, loads: bool) -> CopyAtom:
    if dtype.bits > REGISTER_BITS or dtype.kind == "bool" or (transpose and dtype.bits != 16):
        allowed = "16-bit elements when it transposes" if transpose else "numbers of up to 32 bits"
        raise LayoutError(f"{'ldmatrix' if loads else 'stmatrix'} moves {allowed}, not {dtype}")
    rows, registers = (upcast(bits, dtype.bits) for bits in _bit_layouts(count, transpose))
    instruction = _instruction(count, transpose, loads)
    form = f"U16x{2 * count}_{{}}_T" if transpose else f"U32x{count}_{{}}_N"
    lanes = Layout(WARP_SIZE)
    if loads:
        name, spaces = "SM75_" + form.format("LDSM"), (Space.SHARED, Space.REGISTER)
        return MatrixCopyAtom(name, dtype, lanes, rows, registers, registers, spaces, instruction)
    name, spaces = "SM90_" + form.format("STSM"), (Space.REGISTER, Space.SHARED)
    return MatrixCopyAtom(name, dtype, lanes, registers, rows, registers, spaces, instruction)


def _bit_layouts(count: int, transpose: bool) -> tuple[Layout, Layout]:
    """Return (lane, bit) -> bit, for the rows that lanes address and for their registers."""
    if count == 4:
        rows = Layout((32, 128), (128, 1))
    else:  # the addresses of the other lanes are ignored
        rows = Layout(((8 * count, 4 // count), 128), ((128, 0), 1))
    more, step = ((count,), (1024,)) if count > 1 else ((), ())
    if transpose:
        return rows, Layout(((4, 8), (16, 2, *more)), ((256, 16), (1, 128, *step)))
    if count == 1:
        return rows, Layout((32, 32), (32, 1))
    return rows, Layout((32, (32, count)), (32, (1, 1024)))


def _instruction(count: int, transpose: bool, loads: bool) -> Instruction:
    form = f"sync.aligned.x{count}{'.trans' if transpose else ''}.m8n8.shared.b16"
    options = {"count": count, "transpose": transpose}
    variant = f"x{count}_transposed" if transpose else f"x{count}"
    rows = {"address": Space.SHARED}
    if loads:
        return Instruction(
            "ldmatrix",
            f"ldmatrix.{form} $value, [$address];",
            options,
            outputs=("value",),
            variant=variant,
            effects=Effects(reads=rows, convergent="warp", uniform=False),
        )
    return Instruction(
        "stmatrix",
        f"stmatrix.{form} [$address], $value;",
        options,
        requires=FEATURES["stmatrix"],
        variant=variant,
        effects=Effects(writes=rows, convergent="warp"),
    )
