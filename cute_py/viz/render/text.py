"""Users' text, made safe to show and measured in the columns of a fixed-width font."""

from __future__ import annotations

import re
import unicodedata

# Controls, which XML forbids or a terminal obeys; overrides of direction; and non-characters.
_UNSHOWABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def visible(text: str) -> str:
    r"""Return one line in which what cannot be shown is spelled out.

    >>> print(visible("a\x1b[0m"))
    a\x1b[0m
    """
    return _UNSHOWABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def columns(text: str) -> int:
    """Return the width of a line: wide characters take two columns, and accents none."""
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(char) in "WF" else not unicodedata.combining(char)
        for char in text
    )


def wrapped(text: str, width: int) -> list[str]:
    """Return visible lines of at most `width` columns, broken at spaces where there are any."""
    # `textwrap` counts characters, so wide ones would stick out.
    lines = []
    for paragraph in text.replace("\r\n", "\n").split("\n"):
        line = ""
        for word in re.findall(r" *[^ ]+", visible(paragraph.expandtabs(4))):
            if line and columns(line + word) > width:
                lines.append(line)
                line, word = "", word.lstrip(" ")
            for char in word:
                if columns(line + char) > width:
                    lines.append(line)
                    line = ""
                line += char
        lines.append(line)
    return lines


def counted(number: int, noun: str) -> str:
    """Return "1 thread" or "1,024 threads"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"
