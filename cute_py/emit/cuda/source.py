"""Emitted C++ in two forms: one to read, and one that tells the compiler its Python lines."""

from __future__ import annotations

import os
from typing import NamedTuple
from urllib.parse import quote

from cute_py.errors import SourceLine

# The assembler stops at a quote in a file's name, and garbles backslashes and all but ASCII.
_SAFE_IN_A_NAME = " !#$%&'()*+,/:;<=>@[]^`{|}"


class Source(NamedTuple):
    """CUDA C++, and the name of the kernel in it."""

    text: str
    entry: str
    origins: tuple[SourceLine | None, ...]
    """For each line of `text`, the line of Python that it does the work of."""

    @property
    def files(self) -> dict[str, str]:
        """The Python files, each with its name in the cubin."""
        return {file: _recorded_name(file) for file in {x.file for x in self.origins if x}}

    @property
    def located(self) -> str:
        """The text to compile. Lines with no origin keep their numbers in `text`."""
        files, lines = self.files, []
        current_file, expected = "", 0
        numbered = enumerate(zip(self.text.split("\n"), self.origins, strict=True), 1)
        for position, (line, origin) in numbered:
            file = files[origin.file] if origin else f"{self.entry}.cu"
            number = origin.number if origin else position
            if file != current_file:
                lines.append(f'#line {number} "{file}"')
            elif number != expected:
                lines.append(f"#line {number}")
            lines.append(line)
            current_file, expected = file, number + 1
        return "\n".join(lines)


def _recorded_name(file: str) -> str:
    # A notebook's cell is no file, and its folder is named after the process: in the cache's key,
    # that would make each restart compile again.
    path = os.path.abspath(file) if os.path.isfile(file) else os.path.basename(file)
    return quote(os.fsencode(path.replace(os.sep, "/")), _SAFE_IN_A_NAME) or "<unknown>"
