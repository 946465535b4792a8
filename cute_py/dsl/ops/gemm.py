"""`gemm`: an MMA atom applied across a thread's fragments."""

from cute_py.atoms import GemmOperands, MmaAtom, TiledMMA
from cute_py.dsl.memory import elements, registers
from cute_py.dsl.ops.builder import KernelBuilder
from cute_py.dsl.trace import kernel_trace
from cute_py.dsl.values import condition, typed
from cute_py.errors import TraceError
from cute_py.hardware import Space
from cute_py.ir import TRUE
from cute_py.layout import known_equal, product_each, rank, size
from cute_py.tensor import Bool, Tensor, require_tensor, uint16


def gemm(
    mma: TiledMMA | MmaAtom,
    d: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    accumulate: Bool = True,
    metadata: Tensor | None = None,
) -> None:
    """Set `d` to `a @ b.T + c`, or without `accumulate` to `a @ b.T`.

    The operands are a thread's partitions: `a` (MMA, MMA_M, MMA_K) and `b` (MMA, MMA_N, MMA_K),
    perhaps without the last mode, and `c` and `d` (MMA, MMA_M, MMA_N). They are in registers,
    unless the atom's `space_of` says otherwise.

    With a wgmma atom, `b` and usually `a` are in shared memory, and the call only starts the
    work: leave all operands alone until `wgmma_wait` has covered it.

    A sparse atom also takes the 2:4 `metadata` of `a`, in registers from `partition_E`.
    """
    trace = kernel_trace("cute.gemm")
    atom = mma.atom if isinstance(mma, TiledMMA) else mma
    if not isinstance(atom, MmaAtom):
        raise TraceError(f"the first argument of gemm is a TiledMMA or an MMA atom, not {mma!r}")
    needed = size(mma if isinstance(mma, TiledMMA) else atom.thr_id)
    if trace.kernel.threads < needed:
        raise TraceError(f"{mma} needs {needed} threads, but the block has {trace.kernel.threads}")
    counts = _check_operands(atom, d, a, b, c)
    e = _checked_metadata(atom, metadata, counts)
    if d.engine != c.engine or not known_equal((d.layout, d.offset), (c.layout, c.offset)):
        d.store(c)
    if d.engine.space is Space.REGISTER and not registers.fits_fragments(d, size(d, 0)):
        raise TraceError(f"the accumulator {d} is not at fixed, whole registers")
    test = condition(accumulate)
    operands = GemmOperands(d, a, b, e, True if test is TRUE else typed(test), counts)
    atom.lower_gemm(KernelBuilder(trace), operands)


def _check_operands(
    atom: MmaAtom, d: Tensor, a: Tensor, b: Tensor, c: Tensor
) -> tuple[int, int, int]:
    """Return how often the atom repeats along M, N and K."""
    repeats = {}
    for name, tensor in zip("dabc", (d, a, b, c), strict=True):
        matrix = name.replace("d", "c")
        dtype = getattr(atom, f"dtype_{matrix}")
        space = atom.space_of(matrix.upper())
        if require_tensor(tensor, f"`{name}`").dtype is not dtype:
            raise TraceError(f"{atom} takes {dtype} as `{name}`, not {tensor.dtype}")
        if tensor.engine.space is not space:
            advice = "Call `.load()` on it." if space is Space.REGISTER and name in "ab" else ""
            raise TraceError(f"{atom} takes a {space} tensor as `{name}`, not {tensor}", advice)
        extents = product_each(tensor.shape)
        values = size(getattr(atom, f"layout_{matrix}"), 1)
        static = all(isinstance(n, int) for n in extents)
        if rank(tensor) not in (2, 3) or not static or extents[0] != values:
            raise TraceError(
                f"`{name}` needs the static shape ({values}, repeats, repeats), not {extents}",
                f"Make it with partition_{matrix.upper()}, and index any further modes.",
            )
        elements.check_indices(tensor)
        repeats[name] = (*extents[1:], 1)[:2]
    m, k = repeats["a"]
    n, _ = repeats["b"]
    if repeats["b"] != (n, k) or repeats["c"] != (m, n) or repeats["d"] != (m, n):
        raise TraceError(
            f"the repeats of a (M, K), b (N, K), c and d (M, N) do not agree: {repeats}"
        )
    return m, n, k


def _checked_metadata(atom: MmaAtom, e: object, counts: tuple[int, int, int]) -> Tensor | None:
    if atom.layout_e is None:
        if e is not None:
            raise TraceError(f"{atom} is dense, so it takes no `metadata`")
        return None
    space = atom.space_of("E")
    shape = (2, counts[0], (counts[2] + 1) // 2)
    if (
        not isinstance(e, Tensor)
        or (e.dtype, e.engine.space) != (uint16, space)
        or product_each(e.shape) not in (shape, shape[: 2 if shape[2] == 1 else 3])
    ):
        storage = "registers" if space is Space.REGISTER else f"elements in {space} memory"
        raise TraceError(
            f"{atom} takes uint16 {storage} of the shape {shape} as `metadata`, not {e}",
            "Make them with partition_E and `.load()`.",
        )
    elements.check_indices(e)
    return registers.packed(e, 2) if space is Space.REGISTER else e
