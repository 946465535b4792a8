"""The command line. Each command is a module with `add_arguments(parser)` and `run(options)`."""

import argparse
import codecs
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cute_py.errors import CuteError

_COMMANDS = {
    "show": "draw a layout or an atom, in the terminal or into a file",
    "info": "list versions, GPUs and the cache, and what to install if something is missing",
    "gemm": "run a GEMM on the GPU, or else in the simulator, and check it against float64",
}
_INTERRUPTED = 130  # as a shell reports SIGINT
_BROKEN_PIPE = 141  # and SIGPIPE
_ASCII = dict(zip("─│┌┬┐├┼┤└┴┘·×…→≤", [*"-|+++++++++.x", "...", "->", "<="], strict=True))


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        codecs.register_error(__name__, _in_ascii)
        sys.stdout.reconfigure(errors=__name__)
    try:
        try:
            return _run(list(sys.argv[1:] if argv is None else argv))
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        return _INTERRUPTED
    except CuteError as error:
        print(f"error: {error.problem}\n{error.advice}".rstrip(), file=sys.stderr)
    except (MemoryError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
    return 2


def _run(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog=_program(), description="A CuTe-style layout algebra and Python kernel language."
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="command")
    parsers = {
        name: commands.add_parser(name, help=summary, description=summary)
        for name, summary in _COMMANDS.items()
    }
    if not words or words[0] not in parsers:
        if not parser.parse_args(words[:1]).version:
            parser.error(f"give a command: {', '.join(_COMMANDS)}")
        print("cute-py", importlib.import_module(f"{__name__}.info").own_version())
        return 0
    # Only the chosen command is imported, so that `show` does not wait for the kernel language.
    command = importlib.import_module(f"{__name__}.{words[0]}")
    parser = parsers[words[0]]
    command.add_arguments(parser)
    # A word such as "-1)" is the end of a layout. The space tells argparse that it is no option.
    rest = [" " + word if re.match(r"-[\d_(].*[,)]", word) else word for word in words[1:]]
    return int(command.run(parser.parse_intermixed_args(rest)))


def _in_ascii(error: Any) -> tuple[str, int]:
    """Replace what the terminal's encoding lacks with the nearest that it has."""
    lacking = error.object[error.start : error.end]
    if lacking == "·" and re.fullmatch(r"[\w)]", error.object[error.start - 1 : error.start]):
        return "*", error.end  # a product, and not an empty cell
    return "".join(_ASCII.get(character, "?") for character in lacking), error.end


def _program() -> str:
    """Return the command as it was typed."""
    script = Path(sys.argv[0])
    if script.stem == "cute-py":
        return script.name
    return f"{Path(sys.orig_argv[0]).name} -m cute_py"
