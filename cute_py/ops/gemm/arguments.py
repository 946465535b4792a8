"""The arguments of `matmul`: checked and broadcast as torch would, and made into a problem."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cute_py as cute
from cute_py.hardware import VECTOR_BYTES
from cute_py.ops import checks
from cute_py.ops.checks import shown_shape
from cute_py.ops.gemm.fusion import EpilogueFusion, Form, Term
from cute_py.ops.gemm.markers import Function, Pairwise, unwrapped
from cute_py.ops.gemm.problem import BatchedOperand, GemmProblem
from cute_py.ops.gemm.results import Epilogue, Result, reduction_dtype
from cute_py.ops.modes import UNIT, Mode, broadcast_modes, merged, modes_of, shape_of, with_modes
from cute_py.pipeline import assume_vectors, has_vectors

Shape = Sequence[cute.Int]
Returned = cute.Tensor | tuple[cute.Tensor, ...]

_FLOAT8 = (cute.float8_e4m3, cute.float8_e5m2)
_INT8 = (cute.int8, cute.uint8)
_DTYPES = (*checks.FLOATS, cute.tfloat32, *_FLOAT8, *_INT8)


@dataclass(frozen=True, eq=False)
class _Product:
    """The extents of the sums. The user's arrays lack the side on which an operand is a vector."""

    batch: Shape
    sides: tuple[cute.Int, cute.Int]
    has_sides: tuple[bool, bool]

    @property
    def shape(self) -> tuple[cute.Int, ...]:
        return *self.batch, *itertools.compress(self.sides, self.has_sides)

    def in_form(self, form: Form) -> _Product:
        m, n = self.sides
        has_m, has_n = self.has_sides
        has_sides = (has_m and form.side == 1, has_n and form.side == 0)
        sides = m, n // 2 if form.is_halved else n
        return _Product(self.batch, sides, has_sides if form.op else self.has_sides)

    def view(self, tensor: cute.Tensor, modes: list[Mode]) -> cute.Tensor:
        """Return (M, N, batch) of a tensor that has `modes` for `shape`."""
        remaining = iter(modes[len(self.batch) :])
        row, column = [next(remaining) if is_kept else UNIT for is_kept in self.has_sides]
        return _view(tensor, row, column, modes[: len(self.batch)])


def make_problem(
    a: object,
    b: object,
    out: object = None,
    *,
    bias: object = None,
    epilogue: Function | None = None,
    epilogue_inputs: object = (),
    out_dtype: object = None,
    scale_a: object = None,
    scale_b: object = None,
    tf32: bool = False,
    batch_invariant: bool = False,
) -> tuple[GemmProblem, Returned]:
    """Return the problem and what `matmul` returns: `out` or new arrays. Nothing is launched."""
    a, b = map(_checked_operand, "ab", (a, b))
    if a.dtype is not b.dtype and {a.dtype, b.dtype} not in ({*_FLOAT8}, {*_INT8}):
        raise cute.LaunchError(f"`b` is {b.dtype}, but `a` is {a.dtype}", "Convert one.")
    checks.check_cp_async("matmul", a)
    *batch_a, m, k = modes_of(a) if a.ndim > 1 else [UNIT, *modes_of(a)]
    *batch_b, depth, n = modes_of(b) if b.ndim > 1 else [*modes_of(b), UNIT]
    if k[0] != depth[0]:
        raise cute.LaunchError(
            f"matmul takes (M, K) and (K, N), but `a` is {shown_shape(a)} and `b` is "
            f"{shown_shape(b)}",
            "For a weight stored as (N, K), pass its transpose.",
        )
    batch = checks.broadcast_shape("batches of `a` and `b`", [shape_of(x)[:-2] for x in (a, b)])
    product = _Product(batch, (m[0], n[0]), (a.ndim > 1, b.ndim > 1))
    if not isinstance(epilogue_inputs, tuple):
        epilogue_inputs = () if epilogue_inputs is None else (epilogue_inputs,)
    terms = {"scale_a": scale_a, "scale_b": scale_b, "bias": bias}
    terms |= {f"epilogue_inputs[{i}]": x for i, x in enumerate(epilogue_inputs)}
    fusion = _fusion(product, terms, unwrapped(epilogue), a.dtype)
    results, returned = _results(product, fusion, a, out, out_dtype)
    if out is not None:
        _check_outs(returned, {"a": a, "b": b}, terms, results)
    if tf32 and a.dtype is cute.float32:
        a, b = (cute.recast(x, cute.tfloat32) for x in (a, b))
    operands = _operand(a, m, k, batch_a, batch), _operand(b, n, depth, batch_b, batch)
    whole = Epilogue((m[0], n[0], cute.size((*batch, 1))), fusion, results)
    return GemmProblem(*operands, whole, bool(batch_invariant)), returned


def _view(tensor: cute.Tensor, rows: Mode, columns: Mode, batch: list[Mode]) -> cute.Tensor:
    """Return (rows, columns, batch), with the last mode of `batch` fastest."""
    joined = merged(batch[::-1])
    last = tuple(zip(*joined, strict=True)) if len(joined) > 1 else (*joined, UNIT)[0]
    return with_modes(tensor, rows, columns, last)


def _operand(
    tensor: cute.Tensor, rows: Mode, k: Mode, own: list[Mode], batch: Shape
) -> BatchedOperand:
    own = [UNIT] * (len(batch) - len(own)) + own
    own = [UNIT if extent == 1 or stride == 0 else (extent, stride) for extent, stride in own]
    steps = []
    below: cute.Int = 1
    for mode in reversed(own):
        steps.append(0 if mode is UNIT else below)
        below *= mode[0]
    index = cute.coalesce(cute.Layout((*reversed(batch), 1), (*steps, 0)))
    return BatchedOperand(_view(tensor, rows, k, own), index)


def _checked_operand(name: str, operand: object) -> cute.Tensor:
    operand = checks.checked_array("matmul", name, operand, _DTYPES)
    if operand.ndim == 0:
        raise cute.LaunchError(f"matmul takes vectors and matrices, but `{name}` is 0-d")
    return operand


def _fusion(
    product: _Product, terms: dict[str, object], epilogue: Function | None, operands: cute.DType
) -> EpilogueFusion:
    columns = product.sides[1]
    is_pairwise = isinstance(epilogue, Pairwise)
    if is_pairwise and columns % 2 != 0:
        raise cute.LaunchError(
            f"a pairwise epilogue needs an even number of columns, not {cute.static(columns)}"
        )
    shaped: list[Term] = []
    halved = []
    for name, term in terms.items():
        is_input = name.startswith("epilogue_inputs")
        if not isinstance(term, cute.Tensor):
            shaped.append(_checked_number(name, term, operands, is_optional=not is_input))
            continue
        term = checks.checked_array("matmul", name, term)
        own = product
        if is_pairwise and is_input and (term.ndim == 0 or shape_of(term)[-1] != columns):
            own = product.in_form(Form(is_halved=True))
            halved.append(len(shaped) - 3)
        view = own.view(term, _term_modes(name, term, own, product))
        has_rows = has_vectors(view, 1) and view.shape[1] % view.dtype.count_in(VECTOR_BYTES) == 0
        shaped.append(assume_vectors(view, 1, whole=True) if has_rows else view)
    scale_a, scale_b, bias, *inputs = shaped
    return EpilogueFusion(scale_a, scale_b, bias, epilogue, tuple(inputs), tuple(halved))


def _term_modes(name: str, term: cute.Tensor, own: _Product, product: _Product) -> list[Mode]:
    modes = modes_of(term)
    shape = own.shape
    is_rows = name == "scale_a" and len(modes) == 1
    if is_rows and own.has_sides[1]:
        modes.append(UNIT)

    def broadcasts(modes: list[Mode]) -> bool:
        pairs = zip(modes[::-1], shape[::-1], strict=False)
        return len(modes) <= len(shape) and all(x == 1 or x == extent for (x, _), extent in pairs)

    if not broadcasts(modes):
        advice = "From the last, each extent is the product's or 1."
        if is_rows:
            advice = "A vector has one entry for each row of `a`."
        elif broadcasts([*modes, UNIT]):
            advice = "For one number for each row, add an axis, as in `x[..., None]`."
        halves = "" if own is product else f", nor to its pairs' {cute.static(shape)}"
        raise cute.LaunchError(
            f"`{name}` has the shape {shown_shape(term)}, which does not broadcast to the "
            f"product's {cute.static(product.shape)}{halves}",
            advice,
        )
    return broadcast_modes(modes, shape)


def _checked_number(name: str, value: object, operands: cute.DType, is_optional: bool) -> Term:
    if value is None and is_optional:
        return None
    if not checks.is_number(value):
        raise cute.LaunchError(f"`{name}` is an array or a number, not {value!r}")
    # As a run-time value, a Python float would be rounded to float32.
    is_rounded = operands is cute.float64 and getattr(value, "dtype", None) is cute.float32
    number: cute.Scalar = cute.static(value) if is_rounded else value
    return number


def _checked_dtype(name: Any) -> cute.DType | None:
    if name is float or name is int or (isinstance(name, str) and name in ("float", "int")):
        kind = getattr(name, "__name__", name)
        raise cute.LaunchError(
            f"`out_dtype={kind}` means 32 bits to some libraries and 64 to others",
            f"Say which: cute.{kind}32 or cute.{kind}64.",
        )
    return None if name is None else cute.as_dtype(name)


def _results(
    product: _Product, fusion: EpilogueFusion, a: cute.Tensor, out: object, out_dtype: object
) -> tuple[tuple[Result, ...], Returned]:
    """Return the results, in `out` or in new arrays of the types that are asked for or usual."""
    usual = cute.bfloat16 if a.dtype in _FLOAT8 else a.dtype
    if a.dtype in (*_INT8, cute.tfloat32):  # which give the type of their sums
        usual = cute.float32 if fusion.has_floats else a.dtype.accumulator
    forms, is_tuple = fusion.forms(a.dtype.accumulator, [usual])
    outs = _one_for_each("out", out, len(forms))
    if not isinstance(out_dtype, tuple):  # Then it is not meant for a reduction beside a matrix.
        is_mixed = not all(form.op for form, _ in forms)
        out_dtype = tuple(None if form.op and is_mixed else out_dtype for form, _ in forms)
    dtypes = map(_checked_dtype, _one_for_each("out_dtype", out_dtype, len(forms)))
    results = []
    arrays: list[cute.Tensor] = []
    for (form, computed), given, asked in zip(forms, outs, dtypes, strict=True):
        own = product.in_form(form)
        reduced_in = reduction_dtype(computed)
        # A mask or an index among several results would not survive as a narrow float.
        is_mask_or_index = (
            is_tuple and not computed.is_float and (usual.is_float or computed.bits < 32)
        )
        default = reduced_in if form.op else computed if is_mask_or_index else usual
        name = f"out[{len(arrays)}]" if is_tuple else "out"
        role = "this result" if is_tuple or form.op else f"the product of {a.dtype}"
        array = _array(a, given, own.shape, asked, default, name, role)
        stays_integer = asked is None and array.dtype.is_integer and not form.op
        if stays_integer and array.dtype is cute.int32 and not is_mask_or_index:
            fusion.check_int32_bias()
        if stays_integer and computed.is_float:
            raise cute.TraceError(
                f"`epilogue` returns a float, but the product of integers is {array.dtype}",
                "Pass `out_dtype`: a float type to keep the fraction, or "
                f"{array.dtype} to drop it.",
            )
        results.append(Result(own.view(array, modes_of(array)), form, stays_integer, reduced_in))
        arrays.append(array)
    return tuple(results), tuple(arrays) if is_tuple else arrays[0]


def _one_for_each(name: str, given: object, count: int) -> Sequence[object]:
    values = given if isinstance(given, tuple) else [given] * (count if given is None else 1)
    if len(values) != count:
        raise cute.LaunchError(
            f"there are {count} results, but `{name}` has {len(values)}",
            "Pass a tuple with an entry for each result of `epilogue`, which may be None.",
        )
    return values


def _array(
    a: cute.Tensor,
    out: object,
    shape: Shape,
    asked: cute.DType | None,
    usual: cute.DType,
    name: str,
    role: str,
) -> cute.Tensor:
    if out is None:
        return cute.from_dlpack(cute.empty(shape, asked or usual, like=a))
    out = checks.checked_out("matmul", out, shape, name=name)
    if asked is not None and out.dtype is not asked:
        raise cute.LaunchError(f"`{name}` is {out.dtype}, but `out_dtype` is {asked}")
    if asked is None and not checks.holds(out.dtype, usual):
        raise cute.LaunchError(
            f"`{name}` is {out.dtype}, but {role} is {usual}",
            f"That can lose digits or range. If it is meant, also pass `out_dtype={out.dtype!r}`.",
        )
    return out


def _check_outs(
    returned: Returned,
    operands: dict[str, object],
    terms: dict[str, object],
    results: Sequence[Result],
) -> None:
    """Refuse overlaps. A term may be a matrix itself: each thread reads before it writes."""
    earlier: dict[str, object] = {}
    arrays = returned if isinstance(returned, tuple) else (returned,)
    for index, (array, result) in enumerate(zip(arrays, results, strict=True)):
        in_place = () if result.form.op else terms.keys()
        name = f"out[{index}]" if isinstance(returned, tuple) else "out"
        checks.check_writable(array, operands | terms | earlier, in_place, name)
        earlier[name] = array
