"""`fma`: the MMA atom of one thread, for products without tensor cores."""

from cute_py.atoms.instruction import PURE, Instruction
from cute_py.atoms.mma.atom import MmaAtom, RegisterMmaAtom
from cute_py.errors import LayoutError
from cute_py.layout import Layout
from cute_py.tensor import DTypeLike, as_dtype, float32, float64

_CPP_NAMES = {float32: "float", float64: "double"}


def fma(dtype: DTypeLike) -> MmaAtom:
    """Return the 1 × 1 × 1 atom: a multiply-add of float32 or float64 that rounds once.

    >>> fma("f32")
    MmaAtom(UniversalFMA<float>)
    """
    dtype = as_dtype(dtype)
    if dtype not in _CPP_NAMES:
        raise LayoutError(
            f"the fma atom takes float32 or float64, not {dtype}",
            "Convert the operands, or use mma_sync.",
        )
    ptx = f"fma.rn.{dtype.short} $d[0], $a[0], $b[0], $d[0];"
    instruction = Instruction("fma", ptx, updates=("d",), variant=dtype.short, effects=PURE)
    name = f"UniversalFMA<{_CPP_NAMES[dtype]}>"
    tv = Layout((1, 1))
    return RegisterMmaAtom(name, (1, 1, 1), dtype, dtype, dtype, Layout(1), tv, tv, tv, instruction)
