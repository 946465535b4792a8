"""`show`: draw a layout or an atom."""

import argparse
import codecs
import contextlib
import sys

import cute_py as cute
from cute_py.layout import MAX_CHARACTERS, without_tables
from cute_py.viz import MOST_THINGS, named_atom

_MAX_BYTES = 4 * MAX_CHARACTERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "layout",
        nargs="+",
        help='such as "(4,8):(8,1)" or SM80_16x8x16_F32F16F16F32_TN; - reads standard input',
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="an .svg, .html or .png to write")
    parser.add_argument("--dtype", help="the type of the elements, such as f16, to show banks")
    parser.add_argument("--title", help="a heading for the picture")


def run(options: argparse.Namespace) -> int:
    """Print the picture as text, or save it."""
    text = _standard_input() if options.layout == ["-"] else " ".join(options.layout)
    figure = cute.viz.draw(_figures(text, options.dtype), options.title)
    if options.output is None:
        print(figure)
    else:
        figure.save(options.output)
    return 0


def _figures(text: str, dtype: str | None) -> cute.viz.Figure | list[cute.viz.Figure]:
    """Return the picture of the text, or else one of each of its lines."""
    try:
        return _figure(text, dtype)
    except cute.LayoutError:
        lines = [line for line in without_tables(text).splitlines() if line.strip()]
        if len(lines) > 1:
            with contextlib.suppress(cute.LayoutError):  # `draw` refuses one too many
                return [_figure(line, dtype) for line in lines[: MOST_THINGS + 1]]
        raise


def _figure(text: str, dtype: str | None) -> cute.viz.Figure:
    if atom := named_atom(text, dtype, "Add --dtype f16, say."):
        return cute.viz.draw(atom)
    return cute.viz.draw(cute.Layout.parse(text), dtype=dtype)


def _standard_input() -> str:
    data = sys.stdin.buffer.read(_MAX_BYTES + 1) if sys.stdin else b""
    if len(data) > _MAX_BYTES:
        raise cute.CuteError(f"the input is longer than the limit of {MAX_CHARACTERS} characters")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell writes files
        return data.decode("utf-16", "replace")
    return data.decode("utf-8-sig", "replace")
