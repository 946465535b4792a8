"""What users' instructions state about themselves, and what the compiler makes of it."""

import numpy as np
import pytest

import cute_py as cute
from cute_py.atoms import Effects, Instruction

READS = Effects(reads={"p": "global"})
WRITES = Effects(writes={"p": "global"})


@cute.kernel
def running(x, body):
    body(x)


def launch(body, x=None):
    x = np.arange(4, dtype=np.int32) if x is None else x
    running.launch(x, cute.jit(body), grid=1, block=1)
    return x


@pytest.fixture
def source(nvrtc):
    def compiled(body, **options):
        call = running.launch(cute.Tensor(4, "i32"), cute.jit(body), grid=1, block=32, **options)
        return cute.compile(call, arch="sm_90a").asm["cuda"]

    return compiled


@pytest.mark.parametrize(
    ("effects", "waits_first"),
    [(None, True), (WRITES, True), (Effects(writes={"p": "shared"}), False), (Effects(), False)],
)
def test_a_dependent_launch_waits_only_for_what_may_touch_global_memory(
    source, effects, waits_first
):
    def body(x):
        cute.inline_ptx("st.b32 [$p], 1;", p=cute.int64(64), effects=effects)
        x[0] = 1

    kernel = source(body, overlap=True).partition("__global__")[2]
    assert (kernel.index("follow_previous(") < kernel.index("inline_ptx_st(")) == waits_first


@pytest.mark.parametrize(
    ("effects", "assembly"),
    [
        (None, 'asm volatile("mov.b32 %0, 1;" : "=r"(y) : : "memory");'),
        (Effects(orders_memory=True), 'asm volatile("mov.b32 %0, 1;" : "=r"(y) : : "memory");'),
        (Effects(), 'asm volatile("mov.b32 %0, 1;" : "=r"(y));'),
        (Effects(volatile=False, convergent="warp"), 'asm volatile("mov.b32 %0, 1;" : "=r"(y));'),
        (Effects(volatile=False), 'asm("mov.b32 %0, 1;" : "=r"(y));'),
    ],
)
def test_the_cpp_compiler_is_told_what_may_move(source, effects, assembly):
    def body(x):
        x[0] = cute.inline_ptx("mov.b32 $y, 1;", y=cute.int32, effects=effects)

    assert assembly in source(body)


@pytest.mark.parametrize("volatile", [False, True])
def test_an_unused_load_is_dropped_unless_it_is_volatile(source, volatile):
    effects = Effects(reads={"p": "global"}, volatile=volatile)

    def body(x):
        cute.inline_ptx("ld.global.v2.b32 $y, [$p];", y=cute.Tensor(2, "i32"), p=x, effects=effects)

    assert ("inline_ptx_ld(" in source(body)) == volatile


@pytest.mark.parametrize(
    ("ptx", "effects", "differs"),
    [
        ("mov.b32 $y, 1;", Effects(), False),
        ("mov.b32 $y, 1;", Effects(uniform=False), True),
        ("mov.b32 $y, %laneid;", Effects(), True),
        ("mov.b32 $y, %laneid;", None, True),
        ("mov.b32 $y, %ctaid.x;", None, False),
    ],
)
def test_results_that_may_differ_between_threads(source, ptx, effects, differs):
    def body(x):
        cute.require_uniform("this", cute.inline_ptx(ptx, y=cute.int32, effects=effects))

    if differs:
        with pytest.raises(cute.TraceError, match="the same numbers"):
            source(body)
    else:
        source(body)


def test_a_stated_write_needs_no_updates(source):
    def body(x):
        cute.inline_ptx("st.global.b32 [$p], 7;", p=x, effects=WRITES, model=lambda p: p.write(7))

    assert launch(body).tolist() == [7, 1, 2, 3]
    assert "const int* x" not in source(body)


@pytest.mark.parametrize(
    ("effects", "model", "message"),
    [(WRITES, lambda p: p.read(), "reads through"), (READS, lambda p: p.write(7), "only reads")],
)
def test_a_model_is_held_to_the_effects(effects, model, message):
    with pytest.raises(cute.SimulationError, match=message):
        launch(lambda x: cute.inline_ptx("frob [$p];", p=x, effects=effects, model=model))


def test_the_simulator_checks_convergence_and_owns_up_to_ordering():
    def frob(effects):
        launch(lambda x: cute.inline_ptx("frob;", effects=effects, model=lambda: None))

    with cute.simulation() as run:
        frob(Effects(completion="bulk_group"))
    assert "cannot show how it orders" in str(run)

    @cute.kernel
    def divergent():
        if cute.lane_idx() < 3:
            cute.inline_ptx("frob;", effects=Effects(convergent="warp"), model=lambda: None)
        cute.sync_warp()

    with pytest.raises(cute.SimulationError, match="needs the whole warp"):
        divergent.launch(grid=1, block=32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effects": "reads"}, "is a cute.atoms.Effects"),
        ({"effects": Effects()}, "not among the `reads`"),
        ({"effects": READS, "updates": "p"}, "not among the `writes`"),
        ({"effects": Effects(reads={"q": "global"})}, "Those that can are: p"),
        ({"effects": Effects(reads={"y": "global"})}, "no operand of that name holds an address"),
        ({"effects": Effects(reads={"p": "shared"})}, "but it is in global memory"),
    ],
)
def test_effects_that_do_not_fit_the_operands(options, message):
    with pytest.raises(cute.TraceError, match=message) as caught:
        launch(lambda x: cute.inline_ptx("frob $y, [$p];", y=cute.int32, p=x, **options))
    assert "inline_ptx" in caught.value.line.text


def test_pure_excludes_effects():
    with pytest.raises(cute.TraceError, match="one of the two"):
        launch(
            lambda x: cute.inline_ptx("mov.b32 $y, 1;", y=cute.int32, pure=True, effects=Effects())
        )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reads": "p"}, "maps the names of operands"),
        ({"writes": {"p": "register"}}, "'global', 'shared', 'cluster', not 'register'"),
        ({"proxy": "alias"}, "'generic', 'async'"),
        ({"completion": "later"}, "'mbarrier'"),
        ({"convergent": True}, "'warp'"),
        ({"pending": -1}, "from 0 up"),
        ({"writes": {"p": "global"}, "volatile": False}, "cannot be dropped"),
    ],
)
def test_effects_that_make_no_sense(fields, message):
    with pytest.raises(cute.TraceError, match=message):
        Effects(**fields)


def test_the_ends_of_a_copy_atom_are_among_its_effects():
    def atom(effects):
        ends = {"source": "shared", "destination": "register", "layout_src": "(1,1):(0,0)"}
        return cute.atoms.custom_copy("frob $dst, [$src];", dtype="i32", effects=effects, **ends)

    assert atom(Effects()).instruction.effects == Effects(reads={"src": "shared"})
    assert atom(None).instruction.effects == Effects(reads={"src": "shared"}, opaque=True)
    with pytest.raises(cute.LayoutError, match="no operand of that name holds an address"):
        atom(Effects(writes={"dst": "shared"}))


def test_an_instruction_from_before_there_were_effects_may_do_anything():
    old = object.__new__(Instruction)  # as unpickling makes it
    vars(old).update(family="frob", ptx="frob;", options={}, pure=False, opaque=False)
    assert old.effects.opaque and old.effects.orders_memory and not old.effects.uniform
