"""`cp.reduce.async.bulk`: a TMA reduction of shared memory into global memory.

Each element is one relaxed atomic of the GPU's scope, so many blocks may reduce into one tile.
Otherwise it is a TMA store: it follows a proxy fence, and is waited for in the same bulk groups.
"""

import functools
from dataclasses import dataclass, replace

from cute_py.atoms.copy.eviction import cache_hint
from cute_py.atoms.copy.tma import box_operand
from cute_py.atoms.copy.tma_copy import TmaCopy, make_tma_copy
from cute_py.atoms.instruction import Effects, Instruction, check_choice
from cute_py.atoms.lowering import Builder, CopyOp, CopyOperands, TensorSlice
from cute_py.errors import TraceError
from cute_py.hardware import FEATURES, VECTOR_BYTES, Space
from cute_py.layout import ComposedLayout, Layout, coalesce, is_static, known_equal, size
from cute_py.tensor import DType, Tensor, as_dtype, int32, require_tensor

_instruction = functools.partial(Instruction, requires=FEATURES["tma"])

_INTEGERS = ("s32", "u32", "s64", "u64")
_BITWISE = ("and", "or", "xor")
_TYPES = {
    "add": (*_INTEGERS, "f16", "bf16", "f32", "f64"),
    **dict.fromkeys(("min", "max"), (*_INTEGERS, "f16", "bf16")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    **dict.fromkeys(_BITWISE, _INTEGERS),
}


@dataclass(frozen=True)
class BulkReduce(CopyOp):
    """The reduction of contiguous elements, which needs no tensor map."""

    op: str

    def lower_copy(self, builder: Builder, operands: CopyOperands) -> None:
        """Issue one instruction, which stops where the destination's overhang begins."""
        operands.refuse_barrier()
        source, destination, pred, _ = operands
        _check_contiguous(source, destination)
        instruction = _contiguous(self.op, _hardware_type(self.op, source.dtype))
        whole = TensorSlice(destination, 0, size(destination))
        first_chunk = TensorSlice(destination, 0, source.dtype.count_in(VECTOR_BYTES))
        with builder.only_if(pred):
            builder.check_indices(source, destination)
            builder.issue(
                instruction,
                builder.in_bounds(first_chunk),  # this also refuses an edge within a chunk
                dst=whole,
                src=TensorSlice(source),
                size=int32(builder.bytes_in_bounds(whole)),
            )


def bulk_reduce(op: str = "add") -> BulkReduce:
    """Return the atom with which one thread reduces contiguous shared memory into global memory.

    `op` is "add", "min", "max", "inc", "dec", "and", "or" or "xor". Both tensors start and end at
    multiples of 16 bytes. Fence and wait as for a TMA store.

    >>> import numpy as np, cute_py as cute
    >>> @cute.kernel
    ... def add_ones(x):
    ...     ones = cute.make_smem_tensor(4, x.dtype)
    ...     ones.fill(1)
    ...     cute.fence_proxy_async()
    ...     cute.copy(cute.atoms.bulk_reduce("add"), ones, cute.local_tile(x, 4, 0))
    ...     cute.tma_store_commit()
    ...     cute.tma_store_wait()
    >>> add_ones.launch(x := np.int32([0, 1, 2, 3]), grid=10, block=1)
    >>> x.tolist()
    [10, 11, 12, 13]
    """
    check_choice("a bulk reduction", op, _TYPES)
    return BulkReduce(op)


@dataclass(frozen=True, eq=False, kw_only=True)
class TmaReduce(TmaCopy):
    """A TMA store that reduces its tile into the tensor. Its map's type picks the arithmetic."""

    op: str
    element: DType

    @property
    def dtype(self) -> DType:
        return self.element

    def lower_copy(self, builder: Builder, operands: CopyOperands) -> None:
        if operands.destination.engine.space is Space.SHARED:
            raise TraceError(
                "a TMA reduction goes from shared memory to its tensor, not the other way",
                "To load, make another atom with cute.make_tma_copy.",
            )
        super().lower_copy(builder, operands)

    def store_instruction(self) -> Instruction:
        return _by_tensor_map(self.op, self.map.format.rank, self.evict)


def make_tma_reduce(
    tensor: Tensor,
    smem_layout: Layout | ComposedLayout,
    op: str = "add",
    evict: str = "normal",
    ragged: int | None = None,
) -> TmaReduce:
    """Like `make_tma_copy`, for stores that reduce each tile into `tensor` by `op`.

    `op` is "add", "min", "max", "inc", "dec", "and", "or" or "xor". What overhangs is dropped.

    >>> from cute_py import make_smem_layout
    >>> make_tma_reduce(Tensor((512, 512), "f32"), make_smem_layout((64, 32), "f32")).tile_bytes
    8192
    """
    check_choice("a bulk reduction", op, _TYPES)
    dtype = require_tensor(tensor, "the first argument of make_tma_reduce").dtype
    if op == "add" and dtype.short == "f64":
        raise TraceError(
            "TMA cannot add float64 through a tensor map",
            "Add each contiguous row with cute.atoms.bulk_reduce.",
        )
    mapped_type = _hardware_type(op, dtype)
    copy = make_tma_copy(tensor, smem_layout, evict=evict, ragged=ragged)
    copy = replace(copy, map=replace(copy.map, format=replace(copy.map.format, dtype=mapped_type)))
    return TmaReduce(**vars(copy), op=op, element=dtype)


def _hardware_type(op: str, dtype: DType) -> DType:
    """Return the type that the PTX names for `dtype`, having checked that `op` takes them."""
    if dtype.short not in _TYPES[op]:
        raise TraceError(
            f"there is no bulk reduction {op!r} of {dtype}: it takes "
            f"{', '.join(as_dtype(x).name for x in _TYPES[op])}",
            "Convert the elements, or use cute.atomic.",
        )
    if op in _BITWISE or (op == "add" and dtype.short == "s64"):  # no signed form, but equal bits
        return as_dtype(f"uint{dtype.bits}")
    return dtype


def _check_contiguous(source: Tensor, destination: Tensor) -> None:
    if (source.engine.space, destination.engine.space) != (Space.SHARED, Space.GLOBAL):
        raise TraceError(
            f"a bulk reduction goes from shared to global memory, not from {source} to "
            f"{destination}"
        )
    count = size(source)
    is_alike = source.dtype is destination.dtype and known_equal(size(destination), count)
    if not is_alike or not is_static(count) or source.bounds:
        raise TraceError(
            f"a bulk reduction takes a whole shared tile of static size, and as many elements of "
            f"its type, unlike {source} and {destination}",
            "Cut the global tensor with cute.local_tile.",
        )
    chunk = source.dtype.count_in(VECTOR_BYTES)
    for tensor in (source, destination):
        if not known_equal(coalesce(tensor.layout), Layout(count)):
            raise TraceError(
                f"a bulk reduction moves contiguous elements, unlike those of {tensor}",
                "Reduce a row at a time, or use cute.make_tma_reduce.",
            )
        if count % chunk or tensor.alignment < VECTOR_BYTES:
            raise TraceError(
                f"a bulk reduction moves aligned units of {VECTOR_BYTES} bytes, but {tensor} has "
                f"{tensor.dtype.bytes_of(count)} bytes, {tensor.alignment}-byte aligned",
                f"Make its size, and where it starts, multiples of {chunk} elements.",
            )


@functools.cache
def _contiguous(op: str, dtype: DType) -> Instruction:
    """Reduce `size` bytes at `src` into those at `dst`."""
    kind = f"b{dtype.bits}" if op in _BITWISE else dtype.short
    noftz = ".noftz" if op == "add" and dtype.bits == 16 else ""
    opcode = f"cp.reduce.async.bulk.global.shared::cta.bulk_group.{op}{noftz}.{kind}"
    ptx = f"{opcode} [$dst], [$src], $size;"
    options = {"op": op, "dtype": dtype}
    variant = f"{op}_{kind}"
    return _instruction("bulk_reduce", ptx, options, variant=variant, effects=_effects("dst"))


@functools.cache
def _by_tensor_map(op: str, rank: int, evict: str) -> Instruction:
    """Reduce `src` into the box at `x0`, `x1`... of `map`."""
    qualifier, policy = cache_hint(evict)
    opcode = f"cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.{op}.tile.bulk_group"
    ptx = f"{opcode}{qualifier} {box_operand(rank)}, [$src]{policy};"
    variant = f"{op}_{rank}d"
    return _instruction("tma_reduce", ptx, {"op": op}, variant=variant, effects=_effects("map"))


def _effects(destination: str) -> Effects:
    writes = {destination: Space.GLOBAL}
    reads = {"src": Space.SHARED, **writes}
    return Effects(reads=reads, writes=writes, proxy="async", atomic=True, completion="bulk_group")
