"""Pasted text as tokens, without the marks that editors, chats and keyboards add to it."""

import re
from typing import NamedTuple

from cute_py.errors import LayoutError

MAX_CHARACTERS = 100_000
_CONTEXT = 30

# Unicode's own normalisation would also turn 2² into 22. Each character maps to one, so that
# positions hold.
_PLAIN = {
    **{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)},  # the full-width forms
    **dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013\u2212"), ord("-")),
    **dict.fromkeys(map(ord, "\u2018\u2019\u201c\u201d"), ord('"')),
    **dict.fromkeys(map(ord, "\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"), ord(" ")),
    **str.maketrans("\u3001\u3002\u2236\u25e6\u3008\u3009\u27e8\u27e9", ",.:\u2218<><>"),
}
_COMMENT = re.compile(r"#.*|/\*.*?\*/|(?<=[,;(])[ \t]*//.*")
_OPENING = re.compile(
    r"""(?:```[a-z+]*(?=\s)|[\s"'`])*
    (?:(?:auto\ |using\ )?[^\W\d]\w*\s*=\s*  # an assignment
      | [^\W\d]\w*\s*:\s*(?=[a-z_]*ptr\[|Sw<|tensor<|ArithTuple|\([^:]*:)  # a label
    )?""",
    re.VERBOSE,
)
_WRAPPER = re.compile(r"""(?:tensor|!?cute\.layout)<[\s"]*""")
_TABLE_RULE = re.compile(r"\s*[+┌├└][-─]{3}[-─+┌┬┐├┼┤└┴┘│|\s]*")
_TABLE_TEXT = re.compile(r"[\d\s]*(?:[|│].*)?|\s*(?:…|\.\.\.|\(:,:.*|cropped to .*)\s*")
_TENSOR_VALUES = re.compile(r"[ \t\r]*\n[-=+.\deinfa\s]*")
_CLOSING = "\"'`;:,. \t\r\n\u00a0\u3000"
_TOKEN = re.compile(
    r"""(?P<space>\s+|\{\})
      | (?P<pointer>_?[a-z_]*ptr\[[0-9]{1,3}b\]\((?:unset|0x[0-9a-f]{1,16})\)
          | ptr<\w+(?:,\s*(?:align<[0-9]+>|\w+))*>
          | ArithTuple\([-_0-9, ()]*\))
      | (?P<namespace>(?:::)?cute::(?=_[0-9]))
      | (?P<float>_?[0-9]*\.[0-9]+|[0-9]+\.)
      | (?P<number>(?:_-?)?(?:0[xX][0-9a-fA-F]+|[0-9]+(?:_[0-9]+)*)[uUlL]{0,3}(?!\w))
      | (?P<compose>\u2218|o(?!\w))
      | (?P<name>[^\W\d_]\w*(?:(?:::|\.)[^\W\d_]\w*)*)
      | (?P<mark>\*\*|//|[-+*/%@:,=()\[\]<>])
      | (?P<stray>\w+|.)""",
    re.VERBOSE,
)


def without_tables(text: str) -> str:
    """Return text without the grids that `print_layout` and `print_tensor` put beneath layouts."""
    tensor, _, values = text.rpartition(":")
    if ":" in tensor.partition("ptr[")[2] and _TENSOR_VALUES.fullmatch(values):
        text = tensor
    lines = text.split("\n")
    if not any(map(_TABLE_RULE.fullmatch, lines)):
        return text
    return "\n".join(
        line for line in lines if not (_TABLE_RULE.fullmatch(line) or _TABLE_TEXT.fullmatch(line))
    )


class Token(NamedTuple):
    """A piece of the text. A punctuation mark is its own kind."""

    kind: str
    text: str
    position: int


class Tokens:
    """A cursor over the tokens of one text."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise LayoutError(f"Layout.parse takes a string, not a {type(text).__name__}")
        if len(text) > MAX_CHARACTERS:
            raise LayoutError(f"the text has {len(text)} characters; the limit is {MAX_CHARACTERS}")
        text = _COMMENT.sub(" ", without_tables(text.translate(_PLAIN))).rstrip(_CLOSING)
        opening = _OPENING.match(text)
        start = opening.end() if opening else 0
        if text.endswith(">") and (wrapper := _WRAPPER.match(text, start)):
            text = text[:-1].rstrip(_CLOSING)
            start = wrapper.end()
        self._text = text
        self._tokens = [
            Token(x[0] if x.lastgroup == "mark" else str(x.lastgroup), x[0], x.start())
            for x in _TOKEN.finditer(text, start)
            if x.lastgroup not in ("space", "namespace")
        ]
        self._tokens.append(Token("end", "", len(text)))
        self._next = 0

    def peek(self, ahead: int = 0) -> Token:
        """Return a coming token."""
        return self._tokens[min(self._next + ahead, len(self._tokens) - 1)]

    def take(self, *kinds: str) -> Token | None:
        """Return the next token and move on, if it is of one of these kinds."""
        token = self.peek()
        if token.kind not in kinds:
            return None
        self._next += 1
        return token

    def skip_line(self) -> None:
        """Move on to the first token of the next line."""
        end = self._text.find("\n", self.peek().position)
        while self.peek().kind != "end" and (end < 0 or self.peek().position < end):
            self._next += 1

    def expect(self, kind: str, wanted: str) -> Token:
        """Take a token of this kind, or refuse with what is `wanted` there."""
        token = self.take(kind)
        if token is None:
            found = self.peek()
            what = "the text ends" if found.kind == "end" else f"found {found.text[:_CONTEXT]!r}"
            raise self.error(f"expected {wanted}, but {what}", found)
        return token

    def error(self, problem: str, token: Token, advice: str = "") -> LayoutError:
        """Return a refusal that points at `token`."""
        start = max(token.position - _CONTEXT, 0)
        excerpt = self._text[start : token.position + _CONTEXT]
        shown = "".join(character if character.isprintable() else " " for character in excerpt)
        return LayoutError(
            f"cannot read a layout: {problem}",
            f"  {shown}\n  {' ' * (token.position - start)}^\n"
            + (advice or "A layout is written shape:stride, as in (4,8):(1,4)."),
        )
