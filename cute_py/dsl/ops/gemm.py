"""`gemm`: an MMA atom applied across a thread's fragments."""

from __future__ import annotations

import itertools
from typing import Any

from cute_py.atoms import (
    ADDRESS_MASK,
    CHUNK_BYTES,
    Descriptor,
    MmaAtom,
    RegisterMmaAtom,
    TiledMMA,
    WarpgroupMmaAtom,
    describe_operand,
    sparse_mma,
    swizzle_bytes,
    wgmma,
)
from cute_py.dsl.memory import elements, registers
from cute_py.dsl.memory.global_shared import MemoryEngine, check_swizzle_origin
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import as_expr, condition, typed
from cute_py.errors import TraceError
from cute_py.ir import TRUE, Expr, Operand, SharedBuffer, build
from cute_py.layout import (
    Layout,
    composition,
    known_equal,
    known_multiple,
    product_each,
    rank,
    size,
)
from cute_py.tensor import Tensor, int32, plain_layout, require_tensor, uint16, uint32


def gemm(
    mma: TiledMMA | MmaAtom,
    d: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    accumulate: Any = True,
    metadata: Tensor | None = None,
) -> None:
    """Set `d` to `a @ b.T + c`, or without `accumulate` to `a @ b.T`.

    The operands are a thread's partitions: `a` (MMA, MMA_M, MMA_K) and `b` (MMA, MMA_N, MMA_K),
    perhaps without the last mode, and `c` and `d` (MMA, MMA_M, MMA_N), in registers.

    With a wgmma atom, `b` and usually `a` are in shared memory, and the call only starts the
    work: leave all operands alone until `wgmma_wait` has covered it.

    A sparse atom also takes the positions of `a` as `metadata`, in registers from `partition_E`.
    """
    trace = kernel_trace("cute.gemm")
    atom = mma.atom if isinstance(mma, TiledMMA) else mma
    if not isinstance(atom, RegisterMmaAtom | WarpgroupMmaAtom):
        raise TraceError(f"the first argument of gemm is a TiledMMA or an MMA atom, not {mma!r}")
    needed = size(mma if isinstance(mma, TiledMMA) else atom.thr_id)
    if trace.kernel.threads < needed:
        raise TraceError(f"{mma} needs {needed} threads, but the block has {trace.kernel.threads}")
    counts = _check_operands(atom, d, a, b, c)
    e = _checked_metadata(atom, metadata, counts)
    if d.engine != c.engine or not known_equal((d.layout, d.offset), (c.layout, c.offset)):
        d.store(c)
    if not registers.fits_fragments(d, size(d, 0)):
        raise TraceError(f"the accumulator {d} is not at fixed, whole registers")
    if isinstance(atom, WarpgroupMmaAtom):
        _warpgroup_gemm(atom, d, a, b, e, counts, condition(accumulate))
    else:
        _register_gemm(atom, d, a, b, e, counts, condition(accumulate))


def _check_operands(
    atom: MmaAtom, d: Tensor, a: Tensor, b: Tensor, c: Tensor
) -> tuple[int, int, int]:
    """Return how often the atom repeats along M, N and K."""
    repeats = {}
    for name, tensor in zip("dabc", (d, a, b, c), strict=True):
        matrix = name.replace("d", "c")
        layout, dtype = getattr(atom, f"layout_{matrix}"), getattr(atom, f"dtype_{matrix}")
        in_shared = isinstance(atom, WarpgroupMmaAtom) and layout.stride[0] == 0
        space = "shared" if in_shared else "register"
        if require_tensor(tensor, f"`{name}`").dtype is not dtype:
            raise TraceError(f"{atom} takes {dtype} as `{name}`, not {tensor.dtype}")
        if tensor.engine.space != space:
            advice = "Call `.load()` on it." if space == "register" and name in "ab" else ""
            raise TraceError(f"{atom} takes a {space} tensor as `{name}`, not {tensor}", advice)
        extents = product_each(tensor.shape)
        values, static = size(layout, 1), all(isinstance(n, int) for n in extents)
        if rank(tensor) not in (2, 3) or not static or extents[0] != values:
            raise TraceError(
                f"`{name}` needs the static shape ({values}, repeats, repeats), not {extents}",
                f"Make it with partition_{matrix.upper()}, and index any further modes.",
            )
        elements.check_indices(tensor)
        repeats[name] = (*extents[1:], 1)[:2]
    (m, k), (n, _) = repeats["a"], repeats["b"]
    if repeats["b"] != (n, k) or repeats["c"] != (m, n) or repeats["d"] != (m, n):
        raise TraceError(
            f"the repeats of a (M, K), b (N, K), c and d (M, N) do not agree: {repeats}"
        )
    return m, n, k


def _checked_metadata(atom: MmaAtom, e: Any, counts: tuple[int, int, int]) -> Tensor | None:
    if atom.layout_e is None:
        if e is not None:
            raise TraceError(f"{atom} is dense, so it takes no `metadata`")
        return None
    shape = (2, counts[0], (counts[2] + 1) // 2)
    if (
        not isinstance(e, Tensor)
        or (e.dtype, e.engine.space) != (uint16, "register")
        or product_each(e.shape) not in (shape, shape[: 2 if shape[2] == 1 else 3])
    ):
        raise TraceError(
            f"{atom} takes uint16 registers of the shape {shape} as `metadata`, not {e}",
            "Make them with partition_E and `.load()`.",
        )
    elements.check_indices(e)
    return registers.packed(e, 2)


def _metadata_operand(e: Tensor | None, row: Any, rows: int, k: int) -> dict[str, Operand]:
    return {} if e is None else {"metadata": _atom_operand(e, row, rows, k // 2)}


def _atom_operand(tensor: Tensor, row: Any, rows: int, column: Any, write: bool = False) -> Operand:
    values = size(tensor, 0)
    return registers.fragment(tensor, (row + rows * column) * values, values, write)


def _register_gemm(
    atom: RegisterMmaAtom,
    d: Tensor,
    a: Tensor,
    b: Tensor,
    e: Tensor | None,
    counts: tuple[int, int, int],
    accumulate: Expr,
) -> None:
    rows, columns, depth = counts
    if accumulate is not TRUE:
        d.store(0, pred=typed(build("invert", accumulate)))
    a, b = registers.packed(a, size(a, 0)), registers.packed(b, size(b, 0))
    for k in range(depth):
        with elements.for_each(rows * columns) as index:
            n, m = divmod(index, rows)
            kernel_trace().call(
                atom.instruction if e is None else sparse_mma.multiply(atom, k % 2),
                d=_atom_operand(d, index, rows, 0, write=True),
                a=_atom_operand(a, m, rows, k),
                b=_atom_operand(b, n, columns, k),
                **_metadata_operand(e, m, rows, k),
            )


def _warpgroup_gemm(
    atom: WarpgroupMmaAtom,
    d: Tensor,
    a: Tensor,
    b: Tensor,
    e: Tensor | None,
    counts: tuple[int, int, int],
    accumulate: Expr,
) -> None:
    trace, (rows, columns, depth) = kernel_trace(), counts
    shared_b = _SharedOperand("b", b, atom.shape_mnk[1:])
    stored = (atom.shape_mnk[0], atom.shape_mnk[2] // (1 if e is None else 2))
    shared_a = None if atom.a_in_registers else _SharedOperand("a", a, stored)
    if shared_a is None:
        a = registers.packed(a, size(a, 0))
    transpose_a = shared_a is not None and shared_a.descriptor.transposed
    transposes = transpose_a, shared_b.descriptor.transposed
    trace.call(wgmma.FENCE)
    for k, n, m in itertools.product(range(depth), range(columns), range(rows)):
        a_operands = (
            shared_a.operands(m + rows * k) if shared_a else {"a": _atom_operand(a, m, rows, k)}
        )
        trace.call(
            wgmma.multiply(atom, *transposes, None if e is None else k % 2),
            d=_atom_operand(d, m, rows, n, write=True),
            **a_operands,
            **shared_b.operands(n + columns * k),
            **_metadata_operand(e, m, rows, k),
            accumulate=accumulate if k == 0 else TRUE,
        )
    trace.call(wgmma.COMMIT)


class _SharedOperand:
    """The descriptors of an operand's pieces."""

    def __init__(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        engine, self.name, self.layout = tensor.engine, name, plain_layout(tensor)
        if (
            tensor.bounds
            or not isinstance(engine, MemoryEngine)
            or not isinstance(engine.buffer, SharedBuffer)
        ):
            raise TraceError(
                f"`{name}` overhangs its shared tile", "Use a tile that the atoms divide."
            )
        check_swizzle_origin(tensor)
        swizzle = swizzle_bytes(tensor.layout, tensor.dtype)
        piece = composition(self.layout[0], Layout(shape))
        self.descriptor: Descriptor = describe_operand(piece, swizzle, tensor.dtype)
        self.chunk = CHUNK_BYTES // tensor.dtype.bytes
        start = tensor.offset + getattr(tensor.layout, "offset", 0)
        self._check_aligned(start)
        # The rest of a shared address is the block's rank in its cluster.
        base = (typed(engine.buffer) & ADDRESS_MASK) // CHUNK_BYTES + self.descriptor.low
        self.low = base + start // self.chunk

    def _check_aligned(self, offset: Any) -> None:
        if not known_multiple(offset, self.chunk):
            raise TraceError(f"wgmma needs each piece of `{self.name}` to be aligned to 16 bytes")

    def operands(self, piece: int) -> dict[str, Operand]:
        """Return the two halves of one piece's descriptor."""
        offset = self.layout(piece * size(self.layout, 0))
        self._check_aligned(offset)
        return {
            f"{self.name}_low": as_expr(self.low + offset // self.chunk, int32),
            f"{self.name}_high": as_expr(self.descriptor.high, uint32),
        }
