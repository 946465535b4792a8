"""Printing from a kernel, through the driver's `vprintf`."""

from cute_py.atoms.instruction import Instruction
from cute_py.tensor import DType, bool_

MAX_VALUES = 32
"""The driver prints rubbish for further ones."""


def printf(pieces: tuple[str, ...], dtypes: tuple[DType, ...]) -> Instruction:
    """Print text and C conversions, which alternate in `pieces`, with the operands `v0`, `v1`...

    Each operand is a float64, a 64-bit integer, or a bool for a `%s`.
    """
    text = "".join(x if i % 2 else x.replace("%", "%%") for i, x in enumerate(pieces))
    lines = [
        ".extern .func (.param .b32 status) vprintf(.param .b64 text, .param .b64 values);",
        _string("text", text),
        f".local .align 8 .b8 values[{8 * max(len(dtypes), 1)}];",
        ".reg .b64 pointer;",
        ".param .b64 text_argument;",
        ".param .b64 values_argument;",
        ".param .b32 status;",
    ]
    if bool_ in dtypes:
        lines += [_string("yes", "True"), _string("no", "False")]
    for i, dtype in enumerate(dtypes):
        if dtype is bool_:
            lines += ["cvta.global.u64 pointer, no;", f"@$v{i} cvta.global.u64 pointer, yes;"]
        lines.append(f"st.local.b64 [values+{8 * i}], {'pointer' if dtype is bool_ else f'$v{i}'};")
    lines += [
        "cvta.global.u64 pointer, text;",
        "st.param.b64 [text_argument], pointer;",
        "cvta.local.u64 pointer, values;",
        "st.param.b64 [values_argument], pointer;",
        "call (status), vprintf, (text_argument, values_argument);",
    ]
    ptx = "\n".join(lines)
    return Instruction("printf", ptx, {"pieces": pieces}, variant="line", may_ignore_operands=True)


def _string(name: str, text: str) -> str:
    """Declare text as numbers, which nothing on the way to the GPU can take for syntax."""
    data = text.encode() + b"\0"
    return f".global .align 1 .b8 {name}[{len(data)}] = {{{', '.join(map(str, data))}}};"
