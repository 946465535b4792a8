"""From the log of a failed compile to a short error at a line of Python."""

from __future__ import annotations

import re
from collections.abc import Mapping

from cute_py.errors import SourceLine

_LINES_SHOWN = 6
_WIDTH_SHOWN = 200
_IN_CUDA = re.compile(r"(.*?)\((\d+)\): (?:catastrophic )?error")
_IN_PTX = re.compile(r"ptxas .*?, line (\d+); ")
_NOISE = re.compile(r"\s*\^?\s*$|ptxas info|.*Ptx assembly aborted|\d+ errors? detected")


def excerpt(log: str) -> str:
    """Return a few lines of a log, from its first error on."""
    lines = list(dict.fromkeys(_IN_PTX.sub("", line) for line in _from_first_error(log)))
    if len(lines) > _LINES_SHOWN:
        lines[_LINES_SHOWN:] = [f"... and {len(lines) - _LINES_SHOWN} more lines"]
    return "\n".join(x if len(x) <= _WIDTH_SHOWN else f"{x[:_WIDTH_SHOWN]}..." for x in lines)


def culprit(log: str, ptx: str, files: Mapping[str, str]) -> SourceLine | None:
    """Return the Python line of the first error. `files` gives each file's name in the source."""
    first = "".join(_from_first_error(log)[:1])
    places = []
    if match := _IN_CUDA.match(first):
        places = [(match[1], match[2])]
    elif match := _IN_PTX.match(first):
        names = dict(re.findall(r'(?m)^\s*\.file\s+(\d+) "(.*)"', ptx))
        before = "\n".join(ptx.split("\n")[: int(match[1])])
        marks = re.findall(r"(?:\.loc|inlined_at)\s+(\d+) (\d+)", before)
        places = [(names.get(file, ""), number) for file, number in reversed(marks)]
    for name, number in places:
        for file, recorded in files.items():
            # The compiler puts the working directory before a name that has no folder.
            if recorded in (name, name.rpartition("/")[2]) and int(number):
                return SourceLine(file, int(number))
    return None


def _from_first_error(log: str) -> list[str]:
    lines = [line for line in log.splitlines() if not _NOISE.match(line)]
    errors = (i for i, line in enumerate(lines) if re.search(r"\b(error|fatal)( #\S+)?\s*:", line))
    return lines[next(errors, 0) :]
