"""`cp.async`: a thread's copy from global to shared memory, which completes later."""

import functools
from dataclasses import replace

from cute_py.atoms.copy.atom import CopyAtom, one_of, one_thread_layouts
from cute_py.atoms.copy.eviction import with_eviction
from cute_py.atoms.instruction import FENCE, Effects, Instruction
from cute_py.atoms.lowering import Builder, CopyOperands, TensorSlice
from cute_py.errors import LayoutError
from cute_py.hardware import FEATURES, VECTOR_BITS, Space
from cute_py.tensor import DTypeLike, as_dtype, int32

_instruction = functools.partial(Instruction, requires=FEATURES["cp_async"])
_IN_FLIGHT = Effects(
    reads={"src": Space.GLOBAL}, writes={"dst": Space.SHARED}, completion="cp_async_group"
)

# Where the shared address has a uniform part, the assembler of CUDA 13.0 encodes a hinted cp.async
# as `LDGSTS [R+UR0], desc[UR1]`, whose registers are undefined. So the address is combined with a
# zero that the assembler takes to differ between lanes.
_PER_LANE_ADDRESS = """.reg .b32 to;
mov.u32 to, %lanemask_lt;
shr.u32 to, to, 31;
xor.b32 to, to, $dst;
"""

COMMIT = _instruction("cp_async_commit", "cp.async.commit_group;", effects=FENCE)


class AsyncCopyAtom(CopyAtom):
    """A `cp.async`, which writes zeros for the part of its source that overhangs."""

    def _issue(
        self, builder: Builder, instruction: Instruction, operands: CopyOperands, steps: int
    ) -> None:
        source, destination, pred, _ = operands
        builder.check_indices(source, destination, pred=pred)
        with builder.for_each(steps) as step:
            src = TensorSlice(source, step * self.values, self.values)
            dst = src._replace(tensor=destination)
            read = int32(builder.bytes_in_bounds(src))
            conditions = builder.enabled(pred, step), builder.in_bounds(dst)
            builder.issue(instruction, *conditions, dst=dst, src=src, read=read)


def async_copy(
    dtype: DTypeLike,
    bits: int = VECTOR_BITS,
    cache_in_l1: bool | None = None,
    evict: str = "normal",
) -> CopyAtom:
    """Return the atom that copies 32, 64 or 128 bits from global to shared memory.

    Only 128 bits can bypass the L1 cache, and by default they do. With `evict` "first" or
    "last", the L2 cache evicts the data sooner or later than other data.

    >>> async_copy("f16")
    CopyAtom(SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>, float16)
    >>> async_copy("f16", 64).values
    4
    """
    dtype = as_dtype(dtype)
    widths = [width for width in (32, 64, VECTOR_BITS) if width >= dtype.bits]
    bits = one_of(widths, bits, f"cp.async moves {{}} bits of {dtype}")
    in_l1 = bits < VECTOR_BITS if cache_in_l1 is None else bool(cache_in_l1)
    if bits < VECTOR_BITS and not in_l1:
        raise LayoutError(
            f"a cp.async of {bits} bits cannot bypass the L1 cache",
            "Copy 128 bits, or leave out `cache_in_l1`.",
        )
    name = f"SM80_CP_ASYNC_CACHE{'ALWAYS' if in_l1 else 'GLOBAL'}<uint{bits}_t>"
    size = bits // 8  # of which `read` come from `src`, and the rest are zero-filled
    level = "ca" if in_l1 else "cg"
    ptx = f"cp.async.{level}.shared.global.L2::128B [$dst], [$src], {size}, $read;"
    copy = _instruction("cp_async", ptx, {"bytes": size}, variant=str(size), effects=_IN_FLIGHT)
    copy = with_eviction(copy, evict)
    if copy.hint:
        hinted = _PER_LANE_ADDRESS + copy.hint.ptx.replace("$dst", "to")
        copy = replace(copy, hint=copy.hint._replace(ptx=hinted))
    layouts = one_thread_layouts(bits // dtype.bits)
    spaces = Space.GLOBAL, Space.SHARED
    return AsyncCopyAtom(name, dtype, *layouts, spaces, copy, evict=evict)


def wait(pending: int) -> Instruction:
    """Wait until at most the newest `pending` groups of this thread are unfinished."""
    ptx = f"cp.async.wait_group {pending};"
    effects = Effects(waits_for="cp_async_group", pending=pending)
    return _instruction(
        "cp_async_wait", ptx, {"pending": pending}, variant=str(pending), effects=effects
    )
