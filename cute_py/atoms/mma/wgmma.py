"""`wgmma`, a warpgroup's asynchronous MMA, and the matrix descriptors of its shared operands."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cute_py.atoms.instruction import Effects, Instruction
from cute_py.atoms.lowering import AtomOperand, Builder, GemmOperands
from cute_py.atoms.mma.atom import MmaAtom, OperandTypes, atom_slice, metadata_operand, mma_types
from cute_py.atoms.smem_layout import swizzle_bytes, unswizzled_offset
from cute_py.errors import LayoutError, TraceError
from cute_py.hardware import FEATURES, REGISTER_BITS, VECTOR_BYTES, WARPGROUP_SIZE, WGMMA_M, Space
from cute_py.layout import Int, Layout, composition, known_multiple, make_layout, product_each, size
from cute_py.tensor import DType, DTypeLike, Tensor, int32, plain_layout, uint32

_instruction = functools.partial(Instruction, requires=FEATURES["wgmma"])
_ORDERING = Effects(orders_memory=True, convergent="warpgroup")
_IN_FLIGHT = Effects(proxy="async", completion="wgmma_group", convergent="warpgroup", uniform=False)

FENCE = _instruction(
    "wgmma_fence", "wgmma.fence.sync.aligned;", effects=replace(_ORDERING, fences_registers=True)
)
COMMIT = _instruction("wgmma_commit", "wgmma.commit_group.sync.aligned;", effects=_ORDERING)

_K_BYTES = 32
_SWIZZLE_MODES = {0: 0, 128: 1, 64: 2, 32: 3}
ADDRESS_MASK = 0x3FFFF
"""The rest of a shared address is the block's rank in its cluster."""


@dataclass(frozen=True, repr=False)
class WarpgroupMmaAtom(MmaAtom):
    """An atom that reads B, and A unless `a_in_registers`, through descriptors."""

    a_in_registers: bool
    saturate: bool

    def space_of(self, matrix: str) -> Space:
        is_shared = matrix == "B" or (matrix == "A" and not self.a_in_registers)
        return Space.SHARED if is_shared else Space.REGISTER

    def lower_gemm(self, builder: Builder, operands: GemmOperands) -> None:
        """Issue one group: a fence, the multiplications and a commit."""
        rows, columns, depth = operands.repeats
        atom_m, atom_n, atom_k = self.shape_mnk
        is_sparse = operands.metadata is not None
        b = DescriptorIterator(builder, "b", operands.b, (atom_n, atom_k))
        a: Tensor | DescriptorIterator
        if self.a_in_registers:
            a = builder.packed(operands.a, size(operands.a, 0))
        else:
            stored_k = atom_k // 2 if is_sparse else atom_k
            a = DescriptorIterator(builder, "a", operands.a, (atom_m, stored_k))
        transpose_a = isinstance(a, DescriptorIterator) and a.descriptor.transposed
        builder.issue(FENCE)
        for k, n, m in itertools.product(range(depth), range(columns), range(rows)):
            builder.issue(
                multiply(self, transpose_a, b.descriptor.transposed, k % 2 if is_sparse else None),
                d=atom_slice(operands.d, m, n),
                **({"a": atom_slice(a, m, k)} if isinstance(a, Tensor) else a.operands(m, k)),
                **b.operands(n, k),
                **metadata_operand(operands, m, k),
                accumulate=operands.accumulate if k == 0 else True,
            )
        builder.issue(COMMIT)


def warpgroup_mma(
    dtype: OperandTypes,
    n: int,
    accumulator: DTypeLike | None = None,
    a_in_registers: bool = False,
    *,
    saturate: bool = False,
) -> MmaAtom:
    """Return the 64 × `n` × k atom for operands of `dtype`, or of a pair (A's, B's).

    Its k is 32 bytes. By default it adds into float32 or int32, and integer sums wrap unless they
    `saturate`. Whether an operand is K-major or MN-major follows from its layout when `gemm` is
    called; only 16-bit operands can be MN-major.

    >>> warpgroup_mma("bf16", 256)
    MmaAtom(SM90_64x256x16_F32BF16BF16_SS)
    >>> warpgroup_mma(("e4m3", "e5m2"), 128, a_in_registers=True)
    MmaAtom(SM90_64x128x32_F32E4M3E5M2_RS_TN)
    """
    a, b, c = mma_types("wgmma", dtype, accumulator, saturate)
    if a.bits == 64:
        raise LayoutError(f"there is no wgmma atom for {a}", "Use mma_sync.")
    if n not in range(8, 257, 8):
        raise LayoutError(f"wgmma's n is a multiple of 8 from 8 to 256, not {n!r}")
    if a.is_integer and n > 32 and n % 16:
        raise LayoutError(
            f"above 32, wgmma's n for {a} is a multiple of 16, not {n}", f"Use {n - 8} or {n + 8}."
        )
    n = int(n)
    k = a.count_in(_K_BYTES)
    name = f"SM90_64x{n}x{k}_{(c.short + a.short + b.short).upper()}"
    name += ("_RS" if a_in_registers else "_SS") + ("" if a.bits == 16 else "_TN")
    name += "_SATURATE" if saturate else ""
    if a_in_registers:
        run = REGISTER_BITS // a.bits
        values = Layout((run, 2, 2), (64, 8, 256 * run))
        threads = Layout((4, 8, 4), (64 * run, 1, 16))
        layout_a = make_layout(threads, values if run > 1 else values[1:])
    else:
        layout_a = shared_operand_layout(WGMMA_M, k)
    layout_c = Layout(((4, 8, 4), (2, 2, n // 8)), ((128, 1, 16), (64, 8, 512)))
    layouts = (Layout(WARPGROUP_SIZE), layout_a, shared_operand_layout(n, k), layout_c)
    return WarpgroupMmaAtom(
        name, (WGMMA_M, n, k), a, b, c, *layouts, bool(a_in_registers), bool(saturate)
    )


def shared_operand_layout(rows: int, k: int) -> Layout:
    """Return (thread, value) -> index for a matrix that all threads see whole."""
    return Layout((WARPGROUP_SIZE, (rows, k)), (0, (1, rows)))


@functools.cache
def multiply(
    atom: WarpgroupMmaAtom, transpose_a: bool, transpose_b: bool, selector: int | None = None
) -> Instruction:
    """Set `d` to the product, plus its old value if `accumulate`.

    A descriptor comes as two 32-bit halves, `b_low` and `b_high`, since only the low one varies.
    A is the fragment `a`, or a descriptor in `a_low` and `a_high`. A sparse A also has
    `metadata`, which is read in the pair of each four lanes that `selector` picks.
    """
    _, n, k = atom.shape_mnk
    types = ".".join(t.short for t in (atom.dtype_c, atom.dtype_a, atom.dtype_b))
    in_shared = "b" if atom.a_in_registers else "ab"
    opcode = "wgmma.mma_async" if selector is None else "wgmma.mma_async.sp"
    opcode += f".sync.aligned.m64n{n}k{k}.{types}{'.satfinite' if atom.saturate else ''}"
    operands: list[object] = ["$d", "$a" if atom.a_in_registers else "desc_a", "desc_b"]
    variant = f"m64n{n}k{k}_{atom.dtype_a.short}"
    options = {
        "shape": atom.shape_mnk,
        "dtype_a": atom.dtype_a,
        "dtype_b": atom.dtype_b,
        "transpose_a": transpose_a,
        "transpose_b": transpose_b,
        "saturate": atom.saturate,
    }
    if selector is not None:
        operands += ["$metadata[0]", selector]
        variant += f"_{selector}"
        options["selector"] = selector
    operands.append("$accumulate")
    if atom.dtype_a.is_float:
        operands += [1, 1]  # the scales of A and B
    if atom.dtype_a.bits == 16:
        operands += [int(transpose_a if x == "a" else transpose_b) for x in in_shared]
    lines = [
        f".reg .b64 {', '.join(f'desc_{x}' for x in in_shared)};",
        *(f"mov.b64 desc_{x}, {{${x}_low, ${x}_high}};" for x in in_shared),
        f"{opcode} {', '.join(map(str, operands))};",
    ]
    return _instruction(
        "wgmma" if selector is None else "wgmma_sp",
        "\n".join(lines),
        options,
        updates=("d",),
        variant=variant,
        effects=replace(_IN_FLIGHT, reads={f"{x}_low": Space.SHARED for x in in_shared}),
        updates_if="accumulate",
    )


def wait(pending: int) -> Instruction:
    """Wait until at most the newest `pending` groups of this warp are unfinished."""
    ptx = f"wgmma.wait_group.sync.aligned {pending};"
    effects = Effects(waits_for="wgmma_group", pending=pending, convergent="warpgroup")
    return _instruction(
        "wgmma_wait", ptx, {"pending": pending}, variant=str(pending), effects=effects
    )


class Descriptor(NamedTuple):
    """A matrix descriptor's 32-bit halves. `low` lacks the start address, in 16-byte chunks."""

    transposed: bool
    """Whether the operand is MN-major."""
    low: int
    high: int


def _encode(transposed: bool, swizzle: int, leading_bytes: int, stride_bytes: int) -> Descriptor:
    high = stride_bytes // VECTOR_BYTES | _SWIZZLE_MODES[swizzle] << 30
    return Descriptor(transposed, (leading_bytes // VECTOR_BYTES) << 16, high)


@functools.lru_cache(256)
def describe_operand(tile: Layout, swizzle: int, dtype: DType) -> Descriptor:
    """Return the descriptor of one instruction's (MN, K) `tile`, given before its swizzle."""
    rows, depth = product_each(tile.shape)
    offsets = np.broadcast_to(tile(*np.ogrid[:rows, :depth]) * dtype.bits // 8, (rows, depth))
    width = swizzle or VECTOR_BYTES
    if strides := _core_matrix_strides(offsets, width, dtype):
        if swizzle and depth > dtype.count_in(swizzle):
            raise LayoutError(
                f"this wgmma reads {dtype.bytes_of(depth)} bytes along K, so a K-major "
                f"operand cannot have a {swizzle}-byte swizzle",
                "Use a wider one, as cute.make_smem_layout gives, or none.",
            )
        # With a swizzle the leading offset is unused, and set as the ISA's examples set it.
        return _encode(False, swizzle, VECTOR_BYTES if swizzle else strides[1], strides[0])
    if dtype.bits == 16 and (strides := _core_matrix_strides(offsets.T, width, dtype)):
        return _encode(True, swizzle, *(strides[::-1] if swizzle else strides))
    if dtype.bits != 16 and offsets[1, 0] == dtype.bytes_of(1):
        raise LayoutError(
            f"wgmma reads {dtype} operands only K-major, but {tile} is MN-major",
            "Only 16-bit operands can be either. Transpose it on its way into shared memory.",
        )
    raise LayoutError(
        f"wgmma cannot read a {dtype} operand laid out as {tile} with "
        f"{f'a {swizzle}-byte' if swizzle else 'no'} swizzle",
        f"It needs blocks of 8 adjacent lines of {width} bytes, as cute.make_smem_layout gives.",
    )


def _core_matrix_strides(offsets: np.ndarray, width: int, dtype: DType) -> tuple[int, int] | None:
    """Return the strides down and across, if `offsets` are core matrices of 8 × `width` bytes."""
    rows, columns = offsets.shape
    per_row = dtype.count_in(width)
    down = int(offsets[8, 0]) if rows > 8 else 0
    across = int(offsets[0, per_row]) if columns > per_row else 0
    row, column = np.ogrid[:rows, :columns]
    within = row % 8 * width + column % per_row * dtype.bits // 8
    fits = (offsets == row // 8 * down + column // per_row * across + within).all()
    is_encodable = all(step >= 0 and step % VECTOR_BYTES == 0 for step in (down, across))
    return (down, across) if fits and is_encodable else None


class DescriptorIterator:
    """The descriptors of a shared operand: one for each instruction's tile."""

    def __init__(self, builder: Builder, name: str, tensor: Tensor, shape: tuple[int, int]) -> None:
        if tensor.bounds:
            raise TraceError(
                f"`{name}` overhangs its shared tile", "Use a tile that the atoms divide."
            )
        self._name = name
        self._layout = plain_layout(tensor)
        self._chunk = tensor.dtype.count_in(VECTOR_BYTES)
        start = unswizzled_offset(tensor)
        tile = composition(self._layout[0], Layout(shape))
        swizzle = swizzle_bytes(tensor.layout, tensor.dtype)
        self.descriptor = describe_operand(tile, swizzle, tensor.dtype)
        base = builder.shared_base(tensor) // VECTOR_BYTES + self.descriptor.low
        self._low = base + self._in_chunks(start)

    def operands(self, row: int, column: int) -> dict[str, AtomOperand]:
        """Return the two halves of one tile's descriptor."""
        tile = row + size(self._layout, 1) * column
        offset = self._layout(tile * size(self._layout, 0))
        return {
            f"{self._name}_low": int32(self._low + self._in_chunks(offset)),
            f"{self._name}_high": uint32(self.descriptor.high),
        }

    def _in_chunks(self, offset: Int) -> Int:
        if not known_multiple(offset, self._chunk):
            raise TraceError(f"wgmma needs each piece of `{self._name}` to be aligned to 16 bytes")
        return offset // self._chunk
