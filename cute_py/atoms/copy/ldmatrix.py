"""`ldmatrix` and `stmatrix`: a warp moves 8×8 matrices between shared memory and MMA fragments."""

import functools

from cute_py.atoms.copy.atom import CopyAtom, one_of
from cute_py.atoms.instruction import Effects, Instruction
from cute_py.atoms.lowering import Builder, CopyOperands, TensorSlice
from cute_py.errors import LayoutError
from cute_py.hardware import FEATURES, REGISTER_BITS, WARP_SIZE, Space
from cute_py.layout import Layout, append, make_layout, size, upcast
from cute_py.tensor import DType, DTypeLike, as_dtype

_LOAD = Effects(reads={"address": Space.SHARED}, convergent="warp", uniform=False)
_STORE = Effects(writes={"address": Space.SHARED}, convergent="warp")


class MatrixCopyAtom(CopyAtom):
    """An `ldmatrix` or an `stmatrix`: each lane passes a row's `address`, and holds a `value`."""

    def _issue(
        self, builder: Builder, instruction: Instruction, operands: CopyOperands, steps: int
    ) -> None:
        source, destination, _, _ = operands
        loads = source.engine.space is Space.SHARED
        shared, fragment = (source, destination) if loads else (destination, source)
        row = size(self.layout_src if loads else self.layout_dst, 1)
        builder.check_indices(shared, fragment)
        registers = builder.packed(fragment, self.values, with_values=not loads)
        with builder.for_each(steps) as step:
            value = TensorSlice(registers, step * self.values, self.values)
            builder.issue(instruction, value=value, address=TensorSlice(shared, step * row))
        if loads and registers is not fragment:
            fragment.store(registers)


def ldmatrix(dtype: DTypeLike, count: int = 4, transpose: bool = False) -> CopyAtom:
    """Return the atom that loads `count` matrices, each of eight rows of 16 bytes.

    >>> ldmatrix("bf16", transpose=True)
    CopyAtom(SM75_U16x8_LDSM_T, bfloat16)
    """
    count = one_of((1, 2, 4), count, "ldmatrix moves {} matrices")
    return _atom(as_dtype(dtype), count, bool(transpose), loads=True)


def stmatrix(dtype: DTypeLike, count: int = 4, transpose: bool = False) -> CopyAtom:
    """Return the atom that stores `count` matrices, each of eight rows of 16 bytes.

    >>> stmatrix("f16", count=2)
    CopyAtom(SM90_U32x2_STSM_N, float16)
    """
    count = one_of((1, 2, 4), count, "stmatrix moves {} matrices")
    return _atom(as_dtype(dtype), count, bool(transpose), loads=False)


@functools.cache
def _atom(dtype: DType, count: int, transpose: bool, loads: bool) -> CopyAtom:
    if dtype.bits > REGISTER_BITS or dtype.kind == "bool" or (transpose and dtype.bits != 16):
        allowed = "16-bit elements when it transposes" if transpose else "numbers of up to 32 bits"
        raise LayoutError(f"{'ldmatrix' if loads else 'stmatrix'} moves {allowed}, not {dtype}")
    rows, registers = (upcast(bits, dtype.bits) for bits in _bit_layouts(count, transpose))
    name = "SM75_{}_LDSM_{}" if loads else "SM90_{}_STSM_{}"
    name = name.format(f"U16x{2 * count}", "T") if transpose else name.format(f"U32x{count}", "N")
    ends = (rows, registers) if loads else (registers, rows)
    spaces = (Space.SHARED, Space.REGISTER) if loads else (Space.REGISTER, Space.SHARED)
    instruction = _instruction(count, transpose, loads)
    return MatrixCopyAtom(name, dtype, Layout(WARP_SIZE), *ends, registers, spaces, instruction)


def _bit_layouts(count: int, transpose: bool) -> tuple[Layout, Layout]:
    """Return (lane, bit) -> bit, for the rows that lanes address and for their registers."""
    if count == 4:
        rows = Layout((32, 128), (128, 1))
    else:  # the addresses of the other lanes are ignored
        rows = Layout(((8 * count, 4 // count), 128), ((128, 0), 1))
    lanes = Layout((4, 8), (256, 16)) if transpose else Layout(32, 32)
    bits = Layout((16, 2), (1, 128)) if transpose else Layout(32, 1)
    return rows, make_layout(lanes, append(bits, Layout(count, 1024)) if count > 1 else bits)


def _instruction(count: int, transpose: bool, loads: bool) -> Instruction:
    form = f"sync.aligned.x{count}{'.trans' if transpose else ''}.m8n8.shared.b16"
    options = {"count": count, "transpose": transpose}
    variant = f"x{count}_transposed" if transpose else f"x{count}"
    named = functools.partial(Instruction, options=options, variant=variant)
    if loads:
        ptx = f"ldmatrix.{form} $value, [$address];"
        return named("ldmatrix", ptx, outputs=("value",), effects=_LOAD)
    ptx = f"stmatrix.{form} [$address], $value;"
    return named("stmatrix", ptx, requires=FEATURES["stmatrix"], effects=_STORE)
