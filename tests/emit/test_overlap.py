"""With `overlap=True`, nothing that may depend on the previous kernel comes before the wait."""

import pytest

import cute_py as cute


def store_through_an_address(address):
    cute.inline_ptx("st.global.b32 [$p], 1;", p=address)


def reduce_in_a_loop_and_a_branch(address):
    for i in cute.range(cute.thread_idx().x):
        if i % 2:
            cute.inline_ptx("red.global.add.u32 [$p], 1;", p=address)


def print_it(address):
    cute.printf("{}", address)


def copy_by_an_atom(address):
    atom = cute.atoms.custom_copy(
        "ld.shared.b32 $dst, [$src]; fence.sc.sys;",
        dtype="i32",
        source="shared",
        destination="register",
        layout_src="(1,1):(0,0)",
    )
    cute.copy(atom, cute.make_smem_tensor(1, cute.int32), cute.make_rmem_tensor(1, cute.int32))


@pytest.mark.parametrize(
    ("body", "instruction"),
    [
        (store_through_an_address, "st.global"),
        (reduce_in_a_loop_and_a_branch, "red.global"),
        (print_it, "vprintf, "),
        (copy_by_an_atom, "fence.sc.sys"),
    ],
)
def test_the_wait_comes_before_an_instruction_of_unknown_effects(nvrtc, body, instruction):
    @cute.kernel
    def kernel(x, address, body):
        body(address)
        x[0] = 1

    x = cute.Tensor(1, cute.int32)
    call = kernel.launch(x, 1 << 40, cute.jit(body), grid=1, block=32, overlap=True)
    ptx = cute.compile(call).asm["ptx"]
    assert ptx.index("griddepcontrol.wait") < ptx.index(instruction)
