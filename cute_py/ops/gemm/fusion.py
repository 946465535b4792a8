"""What is done to the sums of a product: scales, a bias, and the user's epilogue function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import cute_py as cute
from cute_py.errors import ForeignOperandError
from cute_py.ops import checks
from cute_py.ops.gemm.markers import Function, Pair, Pairwise, Reduction, RowReduction
from cute_py.pipeline import Fragment, FragmentLayout

Term = cute.Tensor | cute.Scalar | None
REDUCTIONS = ("sum", "max", "min")


@dataclass(frozen=True)
class Form:
    """What kind of result an epilogue returns."""

    is_halved: bool = False
    """Whether it has a number for each pair of columns."""
    op: str = ""
    """Of a reduction."""
    side: int = 0
    """The mode of (M, N) that is reduced."""


@dataclass(frozen=True, eq=False)
class EpilogueFusion:
    """`epilogue(sum * scale_a * scale_b + bias, *inputs)`.

    A term that is a tensor has the shape (M, N, batch) of the sums, or half their columns.
    """

    scale_a: Term = None
    scale_b: Term = None
    bias: Term = None
    epilogue: Function | None = None
    inputs: tuple[Term, ...] = ()
    halved_inputs: tuple[int, ...] = ()
    """The positions of those that have one element for each pair of columns."""
    column_side: int = 1
    """The mode that has the user's columns: 0 once the operands are swapped."""

    def __post_init__(self) -> None:
        if self.epilogue is not None:
            _check_function(self.function, len(self.inputs))
        elif self.inputs:
            raise cute.LaunchError(
                "there are `epilogue_inputs`, but no `epilogue` to take them",
                "Pass one, such as `epilogue=lambda total, x: total + x`.",
            )

    @property
    def function(self) -> Function | None:
        return self.epilogue.function if isinstance(self.epilogue, Pairwise) else self.epilogue

    @property
    def is_pairwise(self) -> bool:
        return isinstance(self.epilogue, Pairwise)

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.scale_a, self.scale_b, self.bias, *self.inputs

    @property
    def tensors(self) -> dict[int, cute.Tensor]:
        """Those of the `terms` that are tensors, by position."""
        return {i: x for i, x in enumerate(self.terms) if isinstance(x, cute.Tensor)}

    @property
    def large_tensors(self) -> dict[int, cute.Tensor]:
        """Those `tensors` that differ both by row and by column."""
        return {
            index: tensor
            for index, tensor in self.tensors.items()
            if not any(isinstance(x, int) and x == 0 for x in tensor.layout.stride[:2])
        }

    @property
    def broadcast_tensors(self) -> dict[int, cute.Tensor]:
        """The other `tensors`."""
        large = self.large_tensors
        return {index: x for index, x in self.tensors.items() if index not in large}

    @property
    def is_empty(self) -> bool:
        """Whether the accumulator is stored as it is."""
        return all(x is None for x in (*self.terms, self.epilogue))

    @property
    def has_floats(self) -> bool:
        """Whether integer sums become floats. Under any scale they do, or they would wrap."""
        dtype = getattr(self.bias, "dtype", None)
        adds_floats = isinstance(self.bias, float) or (dtype is not None and dtype.is_float)
        return adds_floats or self.scale_a is not None or self.scale_b is not None

    def check_int32_bias(self) -> None:
        """Refuse a bias that an int32 result could not hold."""
        bias = self.bias
        is_array = isinstance(bias, cute.Tensor)
        if _exceeds_int32(bias) and (is_array or cute.static(_exceeds_int32, bias)):
            raise cute.LaunchError(
                f"`bias` is {bias.dtype if isinstance(bias, cute.Tensor) else cute.static(bias)}, "
                "which does not fit in the int32 of a product of integers",
                "Pass `out_dtype`: int64 to keep all its bits, or int32 to wrap.",
            )

    def with_tensors(self, change: Callable[[cute.Tensor], cute.Tensor]) -> EpilogueFusion:
        terms = [change(x) if isinstance(x, cute.Tensor) else x for x in self.terms]
        scale_a, scale_b, bias, *inputs = terms
        return replace(self, scale_a=scale_a, scale_b=scale_b, bias=bias, inputs=tuple(inputs))

    def is_halved(self, term: int) -> bool:
        """Return whether the term at this position has an element for each pair of columns."""
        return term - len(self.terms) + len(self.inputs) in self.halved_inputs

    def layout_of(self, sums: FragmentLayout, is_halved: bool) -> FragmentLayout:
        """Return the layout of a term or a result, given the one in which the sums arrive."""
        if not self.is_pairwise:
            return sums
        paired = sums.paired(self.column_side)
        return paired.halved(self.column_side) if is_halved else paired

    def view(self, term: int, sums: Fragment) -> cute.Tensor:
        """Return a thread's elements of a tensor. Broadcast modes have extent 1, to load once."""
        layout = self.layout_of(sums.layout, self.is_halved(term))
        view = sums.with_layout(layout).partition(self.tensors[term])
        return cute.composition(view, _first_where_broadcast(view.layout.stride))

    def apply(
        self,
        sums: cute.Tensor,
        fragment: Fragment,
        shape: tuple[cute.Int, ...],
        dtypes: Sequence[cute.DType],
        loaded: Mapping[int, cute.Tensor],
    ) -> list[tuple[Form, cute.Tensor]]:
        """Return a thread's values of each result, before they are rounded to `dtypes`.

        `loaded` has the tensors that are in registers already, by their position among `terms`.
        """
        sums = fragment.layout.shaped(sums)
        if self.is_pairwise:
            sums = fragment.pair_up(sums, self.column_side)
        terms = list(self.terms)
        for index in self.tensors:
            terms[index] = loaded[index] if index in loaded else self.view(index, fragment).load()
        inside = None
        if self.epilogue is not None:
            own = fragment.with_layout(self.layout_of(fragment.layout, False))
            inside = own.partition(cute.make_identity_tensor(shape)).in_bounds()
        results, _ = self._evaluate(sums, terms, dtypes, inside)
        return results

    def forms(
        self, accumulator: cute.DType, dtypes: Sequence[cute.DType]
    ) -> tuple[list[tuple[Form, cute.DType]], bool]:
        """On the host, return the form and type of each result, and whether they are a tuple."""
        if self.epilogue is None:
            return [(Form(), accumulator)], False

        def example(fusion: EpilogueFusion) -> tuple[list[tuple[Form, cute.DType]], bool]:
            terms = list(fusion.terms)
            for index, tensor in fusion.tensors.items():
                shape = (1, 1) if fusion.is_halved(index) else (2, 1)
                terms[index] = cute.make_rmem_tensor(shape, tensor.dtype)
            sums = cute.make_rmem_tensor((2, 1), accumulator)
            results, is_tuple = fusion._evaluate(sums, terms, dtypes, None)
            return [(form, values.dtype) for form, values in results], is_tuple

        return checks.traced_result(example, self)

    def _evaluate(
        self,
        sums: cute.Tensor,
        terms: Sequence[Term],
        dtypes: Sequence[cute.DType],
        inside: cute.Tensor | None,
    ) -> tuple[list[tuple[Form, cute.Tensor]], bool]:
        scale_a, scale_b, bias, *inputs = map(_widened, terms)
        if sums.dtype.is_integer:
            sums = sums.to(self._wide_enough(sums.dtype, dtypes))
        for scale in (scale_a, scale_b):
            if scale is not None:
                sums = sums * scale
        if bias is not None:
            sums = sums + bias
        if self.function is None:
            return [(Form(), sums)], False
        arguments: list[object] = [sums, *inputs]
        if self.is_pairwise:
            halved = [False, *(i in self.halved_inputs for i in range(len(inputs)))]
            arguments = list(map(_for_pairs, [sums, *inputs], halved))
            inside = None if inside is None else inside[0:1]
        try:
            returned = cute.transform(self.function, *arguments, pred=inside)
        except ForeignOperandError as error:
            raise cute.TraceError(error.problem, _WHERE_TENSORS_GO, error.line) from None
        except AttributeError as error:
            if error.name not in Pair._fields:
                raise
            raise cute.TraceError(f"a number has no `.{error.name}`", _WHERE_PAIRS_ARE) from error
        is_tuple = isinstance(returned, tuple) and not isinstance(returned, Pair | Reduction)
        if is_tuple and not returned:
            raise cute.TraceError("`epilogue` returns an empty tuple, so there is no result")
        return [self._result(x, sums) for x in (returned if is_tuple else [returned])], is_tuple

    def _result(self, returned: object, sums: cute.Tensor) -> tuple[Form, cute.Tensor]:
        form = Form()
        if isinstance(returned, Reduction):
            if not isinstance(returned.op, str) or returned.op not in REDUCTIONS:
                raise cute.TraceError(f'a reduction is "sum", "max" or "min", not {returned.op!r}')
            is_row = isinstance(returned, RowReduction)
            form = Form(op=returned.op, side=self.column_side if is_row else 1 - self.column_side)
            returned = returned.value
        if isinstance(returned, cute.Tensor):
            return replace(form, is_halved=self.is_pairwise), returned
        is_pair = isinstance(returned, Pair) and all(isinstance(x, cute.Tensor) for x in returned)
        if not isinstance(returned, Pair) or not (is_pair and self.is_pairwise):
            raise cute.TraceError(
                f"`epilogue` must return numbers or reductions, not a {type(returned).__name__}",
                "Return a tuple for several results. A `Pair` has two numbers, and needs an "
                "epilogue that is `cute.Pairwise`.",
            )
        even, odd = (cute.math.where(True, x, y) for x, y in (returned, returned[::-1]))
        both = cute.make_fragment_like(sums, even.dtype)  # in their common type
        both[0:1].store(even)
        both[1:2].store(odd)
        return form, both

    def _wide_enough(self, acc: cute.DType, results: Sequence[cute.DType]) -> cute.DType:
        """Return the type in which an integer `acc` meets the terms and the epilogue."""
        has_wide_result = any(x.bits == 64 for x in results)
        if self.has_floats:
            return cute.float64 if has_wide_result else cute.float32
        has_float_result = any(x.is_float for x in results)
        may_wrap = self.bias is not None and (has_float_result or _exceeds_int32(self.bias))
        return cute.int64 if has_wide_result or may_wrap else acc


_WHERE_PAIRS_ARE = (
    "Only an epilogue that is marked `@cute.Pairwise` gets pairs: of the sums, and of the inputs "
    "that have all N columns."
)
_WHERE_TENSORS_GO = (
    "An epilogue works on one number of each input, with operators and cute.math. Pass a tensor as "
    "`scale_a`, `scale_b` or `bias`, or among `epilogue_inputs`, which are read on each call."
)


def _check_function(function: object, inputs: int) -> None:
    if not callable(function):
        raise cute.LaunchError(f"`epilogue` is a function of one number, not {function!r}")
    name = getattr(function, "__name__", type(function).__name__)
    if str(getattr(function, "__module__", "")).partition(".")[0] == "torch":
        raise cute.TraceError(f"torch's `{name}` takes torch's tensors", _WHERE_TENSORS_GO)
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(1 + inputs))
    except TypeError as error:
        raise cute.TraceError(
            f"`epilogue` is a function of one number, and of one more for each of the {inputs} "
            f"`epilogue_inputs`, but {name} cannot take {1 + inputs}: {error}"
        ) from None
    except ValueError:  # Some built-in functions have no signature.
        pass


def _widened(term: Term) -> Term:
    """Integer sums would otherwise take the type of a narrow float, and inputs round each step."""
    is_narrow = isinstance(term, cute.Tensor) and term.dtype.is_float and term.dtype.bits < 32
    return term.to(cute.float32) if isinstance(term, cute.Tensor) and is_narrow else term


def _for_pairs(values: Term, is_halved: bool) -> object:
    """Return an argument of a pairwise epilogue, with a first mode of extent 1."""
    if not isinstance(values, cute.Tensor):
        return values
    if is_halved:
        return cute.composition(values, cute.Layout((1, *cute.product_each(values.shape))))
    last = cute.size(values, 0) - 1  # 0 if both columns have the same element
    return Pair._make((values[0:1], values[last : last + 1]))


def _exceeds_int32(term: Term) -> bool:
    """Return whether `term` is an integer that int32 cannot hold, or has a type with such."""
    if isinstance(term, int):
        return not cute.int32.min <= term <= cute.int32.max
    return getattr(term, "dtype", None) in (cute.int64, cute.uint32, cute.uint64)


def _first_where_broadcast(stride: object) -> cute.Tiler:
    if isinstance(stride, tuple):
        return tuple(map(_first_where_broadcast, stride))
    return 1 if isinstance(stride, int) and stride == 0 else None
