"""`mma.sync`: a warp multiplies matrices that it holds in registers."""

from cute_py.atoms.instruction import Effects, Instruction
from cute_py.atoms.mma.atom import MmaAtom, OperandTypes, RegisterMmaAtom, mma_types
from cute_py.errors import LayoutError
from cute_py.hardware import FEATURES, OLDEST, REGISTER_BITS, WARP_SIZE
from cute_py.layout import Layout, make_layout
from cute_py.tensor import DType, DTypeLike, float16

# What a form of the instruction requires, and how its name begins in CuTe.
_VOLTA = OLDEST, "SM70"
_TURING = OLDEST, "SM80"  # CuTe's SM75 atoms are a few of its SM80 ones again
_AMPERE = FEATURES["mma_m16n8k16"], "SM80"
_ADA = FEATURES["fp8"], "SM89"
_HOPPER = FEATURES["mma_f64_m16"], "SM90"

_FORMS = {
    "f16": {(16, 16): _AMPERE, (16, 8): _TURING, (8, 4): _VOLTA},
    "bf16": {(16, 16): _AMPERE, (16, 8): _AMPERE},
    "tf32": {(16, 8): _AMPERE, (16, 4): _AMPERE},
    "f64": {(8, 4): _AMPERE, (16, 4): _HOPPER, (16, 8): _HOPPER, (16, 16): _HOPPER},
    **{t: {(16, 32): _AMPERE, (16, 16): _AMPERE, (8, 16): _TURING} for t in ("s8", "u8")},
    **{t: {(16, 32): _ADA} for t in ("e4m3", "e5m2")},
}
"""Each (m, k), in order of preference."""
_ORDERS = {"TN": "row.col", "NT": "col.row", "NN": "col.col", "TT": "row.row"}


def mma_sync(
    dtype: OperandTypes,
    accumulator: DTypeLike | None = None,
    k: int | None = None,
    *,
    m: int | None = None,
    saturate: bool = False,
    order: str = "TN",
) -> MmaAtom:
    """Return the `m` × 8 × `k` atom for operands of `dtype`, or of a pair (A's, B's).

    By default it is the largest that sm_80 has (sm_89 for 8-bit floats), and adds into float32,
    int32 or float64. Integer sums wrap unless they `saturate`. Only the 8 × 8 × 4 atom of float16
    has another `order` of its fragments than "TN", in which both run along K.

    >>> mma_sync("bf16")
    MmaAtom(SM80_16x8x16_F32BF16BF16F32_TN)
    >>> mma_sync(("s8", "u8"), k=16, saturate=True)
    MmaAtom(SM80_16x8x16_S32S8U8S32_TN_SATURATE)
    """
    a, b, c = mma_types("mma.sync", dtype, accumulator, saturate)
    m, k = _form(a, m, k)
    requires, series = _FORMS[a.short][m, k]
    in_quad_pairs = a is float16 and m == 8
    orders = list(_ORDERS) if in_quad_pairs else ["TN"]
    if order not in orders:
        raise LayoutError(f"the {m} × 8 × {k} atom of {a} has the orders {orders}, not {order!r}")
    types = [t.short for t in (c, a, b, c)]
    mnemonic = f"mma.sync.aligned.m{m}n8k{k}.{_ORDERS[order]}.{'.'.join(types)}"
    instruction = Instruction(
        "mma",
        f"{mnemonic}{'.satfinite' if saturate else ''} $d, $a, $b, $d;",
        {"shape": (m, 8, k), "saturate": bool(saturate), "order": _ORDERS[order]},
        updates=("d",),
        requires=requires,
        variant=f"m{m}n8k{k}_{a.short}",
        effects=Effects(convergent="warp"),
    )
    name = f"{series}_{m}x8x{k}_{''.join(types).upper()}_{order}{'_SATURATE' if saturate else ''}"
    if in_quad_pairs:
        return RegisterMmaAtom(name, (m, 8, k), a, b, c, *_quad_pair_layouts(c, order), instruction)
    run = max(REGISTER_BITS // a.bits, 1)
    layouts = Layout(WARP_SIZE), _fragment(m, k, run), _fragment(8, k, run), _fragment(m, 8, 2)
    return RegisterMmaAtom(name, (m, 8, k), a, b, c, *layouts, instruction)


def _form(dtype: DType, m: int | None, k: int | None) -> tuple[int, int]:
    for rows, depth in _FORMS[dtype.short]:
        if m in (None, rows) and k in (None, depth):
            return rows, depth
    asked = " and ".join(f"{x} = {n!r}" for x, n in (("m", m), ("k", k)) if n is not None)
    raise LayoutError(
        f"mma.sync on {dtype} has no form with {asked}",
        f"Its (m, k) are {', '.join(map(str, _FORMS[dtype.short]))}.",
    )


def _fragment(rows: int, columns: int, run: int) -> Layout:
    """Four lanes share a row, each with `run` adjacent columns; that repeats down, then across."""
    lanes = Layout((4, 8), (rows * run, 1))
    across = (columns // (4 * run), 4 * run * rows)
    steps = (run, rows), (rows // 8, 8), across
    modes = [Layout(extent, stride) for extent, stride in steps if extent > 1] or [Layout(1, 0)]
    return make_layout(lanes, make_layout(*modes) if len(modes) > 1 else modes[0])


def _quad_pair_layouts(accumulator: DType, order: str) -> tuple[Layout, Layout, Layout, Layout]:
    """Lanes 0-3 and 16-19 make one product, so it takes four atoms to fill a warp."""
    along_k = Layout((8, 4), (1, 8))
    across_k = Layout(((4, 2), 4), ((8, 4), 1))
    a, b = (along_k if got == usual else across_k for got, usual in zip(order, "TN", strict=True))
    if accumulator is float16:
        c = Layout((8, 8), (1, 8))
    else:
        c = Layout(((2, 2, 2), (2, 2, 2)), ((1, 16, 4), (8, 2, 32)))
    return Layout((4, 2), (1, 16)), a, b, c
