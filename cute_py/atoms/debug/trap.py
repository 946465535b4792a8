"""Instructions that stop a kernel, and make the next wait for it fail."""

from cute_py.atoms.instruction import Instruction

TRAP = Instruction("trap", "trap;")
FAULT = Instruction(
    "fault", "{ .reg .u64 odd; mov.u64 odd, 1; st.volatile.global.u32 [odd], 0; exit; }"
)
"""Stops a kernel by a misaligned store. After `trap`, the assembler gives a warp that has raised
its registers by `setmaxnreg` no more than it had."""


def assert_fail(message: str, file: str, line: int, function: str) -> Instruction:
    """Stop the kernel through the driver, which prints these with the block and the thread."""
    lines = [
        ".extern .func __assertfail(.param .b64 text, .param .b64 file, .param .b32 line, "
        ".param .b64 name, .param .b64 character_size);"
    ]
    for name, text in {"message": message, "file": file, "function": function}.items():
        codes = ", ".join(map(str, text.encode(errors="replace") + b"\0"))
        lines += [
            f".global .b8 {name}_text[] = {{{codes}}};",
            f".reg .b64 {name}_address;",
            f"cvta.global.u64 {name}_address, {name}_text;",
        ]
    arguments = f"message_address, file_address, {line}, function_address, 1"
    return Instruction("assert_fail", "\n".join([*lines, f"call __assertfail, ({arguments});"]))
