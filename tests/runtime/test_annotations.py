"""What an annotation asks of an argument."""

import importlib.util
import typing
from typing import Annotated, Optional

import numpy as np
import pytest

import cute_py as cute
from cute_py import Constexpr as Static
from tests.devices import on_each_device, run

Tile = cute.Constexpr[int]


class NotConstexpr:
    pass


def launched(annotation, value, device="cpu", dtype=np.float64):
    """Return what a kernel sees of an annotated argument while tracing, and what it stores."""
    seen, out = [], np.zeros(1, dtype)

    def put(out, x, note):
        note(getattr(x, "dtype", "static"))
        out[0] = x

    put.__annotations__["x"] = annotation
    run(device, cute.kernel(put).launch, out, value, seen.append, grid=1, block=1)
    return seen[-1], out[0]


@pytest.mark.parametrize(
    "annotation",
    [
        *[Static, Tile, Static[int] | None, Optional[Static], Annotated[Static, "rows"]],  # noqa: UP045
        *["Static", "Tile", "Static[int] | None", "typing.Optional[Tile]", "cute.Constexpr[Gone]"],
        "only_for_type_checkers.Constexpr",
        typing.Final[Tile],
    ],
)
def test_constexpr_under_any_name(annotation):
    assert launched(annotation, 3) == ("static", 3)


@pytest.mark.parametrize(
    "annotation",
    [NotConstexpr, "NotConstexpr", Annotated[int, "Constexpr"], "not a Constexpr!", int],
)
def test_the_spelling_alone_is_nothing(annotation):
    assert launched(annotation, 3) == (cute.int32, 3)


def test_a_local_alias_in_a_postponed_annotation():
    Fixed = cute.Constexpr

    @cute.kernel
    def fill(out, n: "Fixed"):
        out[0] = len([0] * n)

    out = np.zeros(1)
    fill.launch(out, 4, grid=1, block=1)
    assert out[0] == 4


POSTPONED = """
from __future__ import annotations
from typing import TYPE_CHECKING
import cute_py as cute

if TYPE_CHECKING:
    from cute_py import Constexpr, Constexpr as Hidden, Int, Tensor
Early = cute.Constexpr

def make():
    Local = cute.Constexpr[int]

    @cute.jit
    def is_static(x: Tensor, n: {annotation}, tuned: Local = 0):
        return not isinstance(n, cute.Arithmetic)

    return is_static

plain = make()
tuned = cute.autotune([dict(tuned=1)])(plain)
Late = cute.Constexpr
"""


@pytest.fixture(params=["plain", "tuned"])
def postponed(request, tmp_path):
    def define(annotation):
        (tmp_path / "program.py").write_text(POSTPONED.format(annotation=annotation))
        spec = importlib.util.spec_from_file_location("program", tmp_path / "program.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return getattr(module, request.param)

    return define


@pytest.mark.parametrize("annotation", ["Early", "Local", "Late", "Late | None", "Constexpr[int]"])
def test_an_alias_under_postponed_annotations_is_static(postponed, annotation):
    assert postponed(annotation)(np.zeros(1), 3)


@pytest.mark.parametrize("annotation", ["Int", "Tensor | float"])
def test_a_postponed_type_of_number_is_not_static(postponed, annotation):
    assert not postponed(annotation)(np.zeros(1), 3)


@pytest.mark.parametrize("annotation", ["Hidden", "Hidden[int] | None", "settings.Static"])
def test_a_number_is_refused_if_its_annotation_is_only_for_type_checkers(postponed, annotation):
    function = postponed(annotation)
    assert function(np.zeros(1), None)
    for call in (lambda x: function(x, 3), lambda x: function(x, n=3)):
        with pytest.raises(cute.LaunchError, match=r"(?s)`n` of is_static.*TYPE_CHECKING"):
            call(np.zeros(1))


@on_each_device
@pytest.mark.parametrize(
    ("annotation", "value", "dtype", "stored"),
    [
        (cute.float64, 0.1, cute.float64, 0.1),
        ("cute.float64", 3, cute.float64, 3),
        (np.float64, 2**53 - 1, cute.float64, 2**53 - 1),
        (cute.float32, 0.1, cute.float32, np.float32(0.1)),
        (cute.float16, 0.1, cute.float16, np.float16(0.1)),
        (cute.int64, 7, cute.int64, 7),
        (cute.uint32, 2**32 - 1, cute.uint32, 2**32 - 1),
        (cute.uint64, 2**63, cute.uint64, 2**63),
        (cute.uint8, np.int64(200), cute.uint8, 200),
        ("cute.int16 | None", True, cute.int16, 1),
        ("Annotated[cute.uint8, 'level']", 3, cute.uint8, 3),
        (Annotated[cute.uint8, range(9)], 3, cute.uint8, 3),
        (Annotated[float, cute.float64], 0.1, cute.float64, 0.1),
    ],
)
def test_a_dtype_is_honoured(device, annotation, value, dtype, stored):
    assert launched(annotation, value, device) == (dtype, stored)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (cute.int32, 2**31, "2147483648, which does not fit its annotation int32"),
        (cute.uint8, -1, "-1, which does not fit its annotation uint8"),
        (cute.int32, 2.5, "annotated int32, but is given a float"),
    ],
)
def test_a_value_that_its_dtype_cannot_hold(annotation, value, message):
    with pytest.raises(cute.LaunchError, match=message):
        launched(annotation, value)


def test_each_call_is_checked():
    @cute.kernel
    def put(out, x: cute.int8):
        out[0] = x

    out = np.zeros(1)
    put.launch(out, 127, grid=1, block=1)
    with pytest.raises(cute.LaunchError, match="128"):
        put.launch(out, 128, grid=1, block=1)
    assert out[0] == 127


def test_helpers_and_host_functions_honour_dtypes():
    @cute.jit
    def square(x: cute.int64):
        return x * x

    @cute.kernel
    def put(x, out, third):
        out[0], out[1] = square(x[0]), third

    @cute.jit
    def launch(x, out, third: cute.float16):
        put.launch(x, out, third, grid=1, block=1)

    out = np.zeros(2)
    launch(np.int32([100_000]), out, 1 / 3)
    assert out.tolist() == [1e10, np.float16(1 / 3)]
