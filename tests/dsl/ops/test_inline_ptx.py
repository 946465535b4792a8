"""`inline_ptx` does on a GPU what its model does in the simulator, and explains mistakes."""

import numpy as np
import pytest

import cute_py as cute
from cute_py.tensor import ALL_DTYPES
from tests.devices import on_each_device, run

THREADS = 48  # so that one warp is partial
LANE = np.arange(THREADS)


def launch(body, *arrays, threads=32):
    cute.kernel(body).launch(*(arrays or [np.zeros(32, np.int32)]), grid=1, block=threads)


def compiled(body, arch="sm_90a"):
    call = cute.kernel(body).launch(cute.Tensor((32,), "i32"), grid=1, block=32)
    return cute.compile(call, arch=arch)


@cute.kernel
def registers_kernel(x, out):
    t = cute.thread_idx().x
    v = x[t]
    out[t, 0] = cute.inline_ptx(
        "lop3.b32 $d, $a, $b, $a, $table",
        d=cute.int32,
        a=v,
        b=t,
        table=0x3C,  # must be a literal
        pure=True,
        model=lambda a, b, table: a ^ b,
    )
    odd, out[t, 2] = cute.inline_ptx(
        """
        .reg .b32 bit;  // a "temporary" that costs $5 \\
        and.b32 bit, $v, 1; setp.ne.b32 $odd, bit, 0;
        mov.b32 bit, %%laneid; /* naïve */
        selp.b32 $picked, bit, $other, $flag;
        """,
        odd=cute.bool_,
        picked=cute.int32,
        v=v,
        other=-3,
        flag=t > 9,
        model=lambda v, other, flag: (v & 1, np.where(flag, np.arange(32), other)),
    )
    out[t, 1] = odd
    total = cute.Var(v)
    old = cute.inline_ptx(
        "mov.b32 $old, $total; add.s32 $total, $total, 100;",
        old=cute.int32,
        total=total,
        updates="total",
        pred=t % 3 == 0,
        model=lambda total: (total, total + 100),
    )
    out[t, 3], out[t, 4] = old, total.value
    halves = cute.inline_ptx(
        "mov.b64 $halves, $wide;",
        halves=cute.Tensor((2,), "i32"),
        wide=(cute.int64(v) << 32) + t,
        model=lambda wide: wide.view(np.int32).reshape(32, 2),
    )
    cute.inline_ptx(
        "sub.s32 $r[1], $r[1], $r[0];",
        r=halves,
        updates="r",
        pred=t != 5,
        model=lambda r: np.stack([r[:, 0], r[:, 1] - r[:, 0]], axis=1),
    )
    out[t, 5], out[t, 6] = halves[0], halves[1]
    pair = cute.inline_ptx(
        "cvt.rn.f16x2.f32 $pair[0], $high, $low;",
        pair=cute.Tensor((2,), "f16"),
        high=cute.float32(v),
        low=2.0,
        model=lambda high, low: np.stack([low, high], axis=1),
    )
    doubled = cute.inline_ptx(
        "add.f16 $y, $x, $x;", y=cute.float16, x=pair, elementwise=True, model=lambda x: x + x
    )
    out[t, 7], out[t, 8] = cute.int32(doubled[0]), cute.int32(doubled[1])
    cute.inline_ptx(
        "neg.s32 $x, $x;",
        x=halves,
        updates="x",
        pred=halves > 7,
        elementwise=True,
        model=lambda x: -x,
    )
    out[t, 9], out[t, 10] = halves[0], halves[1]


@on_each_device
def test_numbers_lists_results_and_updates(device):
    x, out = (LANE * 7 - 90).astype(np.int32), np.zeros((THREADS, 11), np.int32)
    run(device, registers_kernel.launch, x, out, grid=1, block=THREADS)
    third, difference = LANE % 3 == 0, x - LANE * (LANE != 5)
    expected = [x ^ LANE, x & 1, np.where(LANE > 9, LANE % 32, -3), x * third, x + 100 * third]
    expected += [LANE, difference, np.full(THREADS, 4), 2 * x]
    expected += [np.where(column > 7, -column, column) for column in (LANE, difference)]
    assert out.T.tolist() == np.array(expected).tolist()


def count(p):
    old = np.zeros(32, np.int32)
    for lane in p.each_lane():
        old += lane.read()
        lane.write(lane.read() + 1)
    return old


@cute.kernel
def memory_kernel(x, out, counter, ragged):
    t = cute.thread_idx().x
    shared, barrier = cute.make_smem_tensor((2, THREADS), "i32"), cute.make_mbarriers(1)[0]
    if t == 0:
        barrier.init(THREADS)
        cute.fence_mbarrier_init()
    cute.sync_threads()
    pair = cute.inline_ptx(
        "ld.global.nc.v2.b32 $v, [$p + 8];",
        v=cute.Tensor((2,), "i32"),
        p=x[t, None],
        model=lambda p: p.read(2, offset=8),
    )
    cute.inline_ptx(
        "st.shared.v2.b32 [$p], $v;",
        p=shared[None, t],
        v=pair,
        updates="p",
        model=lambda p, v: p.write(v),
    )
    cute.inline_ptx(
        "mbarrier.arrive.shared.b64 _, [$b];", b=barrier, arch="sm_80", model=lambda b: b.arrive()
    )
    barrier.wait(0)
    out[t, 0], out[t, 1] = shared[0, THREADS - 1 - t], shared[1, THREADS - 1 - t]
    out[t, 2] = cute.inline_ptx(
        "atom.global.add.s32 $old, [$p], 1;",
        old=cute.int32,
        p=(counter, 1),
        updates="p",
        model=count,
    )
    tile = cute.local_tile(cute.local_tile(ragged, 2 * THREADS, 0), 2, t)
    cute.inline_ptx(
        "red.global.add.s32 [$p], $v;",
        p=tile,
        v=pair,
        updates="p",
        elementwise=True,
        model=lambda p, v: p.write(p.read() + v),
    )


@on_each_device
def test_addresses_in_global_and_shared_memory(device):
    x = np.arange(THREADS * 4, dtype=np.int32).reshape(THREADS, 4).copy()
    out, counter = np.zeros((THREADS, 3), np.int32), np.zeros(4, np.int32)
    ragged = np.ones(2 * THREADS, np.int32)
    run(device, memory_kernel.launch, x, out, counter, ragged[:51], grid=1, block=THREADS)
    assert out[:, :2].tolist() == x[::-1, 2:].tolist()
    assert (sorted(out[:, 2]), counter.tolist()) == (LANE.tolist(), [0, THREADS, 0, 0])
    assert ragged.tolist() == (1 + x[:, 2:].ravel() * (np.arange(2 * THREADS) < 51)).tolist()


def test_those_kernels_compile(nvrtc):
    vector, matrix = (cute.Tensor((64,) * rank, "i32", dynamic=True) for rank in (1, 2))
    first = cute.compile(registers_kernel.launch(vector, matrix, grid=1, block=THREADS))
    assert "%laneid" in first.asm["ptx"]
    assert "temporary" not in first.asm["cuda"]
    second = cute.compile(memory_kernel.launch(matrix, matrix, vector, vector, grid=1, block=48))
    assert "red.global.add.s32" in second.asm["ptx"]


@pytest.mark.parametrize("pure", [False, True])
def test_only_a_pure_instruction_is_dropped_when_unused(nvrtc, pure):
    def body(x):
        cute.inline_ptx("brev.b32 $y, $x;", y=cute.int32, x=x[0], pure=pure)

    assert ("brev.b32" in compiled(body).asm["ptx"]) != pure


def test_a_special_register_needs_no_operand_beside_it(nvrtc):
    def body(x):
        cute.inline_ptx(".reg .b32 clock; mov.u32 clock, %clock; nanosleep.u32 clock;")
        cute.inline_ptx(".reg .b32 sm; mov.u32 sm, %%smid; nanosleep.u32 $sm;", sm=5)

    ptx = compiled(body).asm["ptx"]
    assert ", %clock;" in ptx and ", %smid;" in ptx


def test_quotes_stay_inside_the_string(nvrtc):
    def body(x):
        cute.inline_ptx('.pragma "nounroll";')

    assert '.pragma "nounroll";' in compiled(body).asm["ptx"]


@pytest.mark.parametrize(
    "ptx", ["frob.b32 $y;", "add.s32 $y, 1;", "mov.b32 $y, 1; ; @ !", '"); int $y; asm("\\']
)
def test_what_the_assembler_refuses_is_reported_at_its_line(nvrtc, ptx):
    def body(x):
        x[0] = cute.inline_ptx("mov.b32 $y, 1;", y=cute.int32)
        x[1] = cute.inline_ptx(ptx, y=cute.int32)

    with pytest.raises(cute.CompileError, match="did not accept") as caught:
        compiled(body).asm["cubin"]
    assert "inline_ptx(ptx" in caught.value.line.text


def ptx_call(ptx, **operands):
    return cute.inline_ptx(ptx, **operands)


def registers(count, dtype="i32"):
    return cute.make_rmem_tensor(count, dtype)


@pytest.mark.parametrize(
    ("ptx", "operands", "message"),
    [
        (None, lambda x: {}, "as a string"),
        ("// nothing", lambda x: {}, "no instruction"),
        ("mov.b32 %0, 1;", lambda x: {}, "numbered operand `%0`"),
        ("mov.b32 $, 1;", lambda x: {}, "no name after it"),
        ("{ ret;", lambda x: {}, "braces"),
        ("ret\0;", lambda x: {}, "not ASCII"),
        ('#line 1 "a"\nret;', lambda x: {}, "preprocessor"),
        ("op $a;", lambda x: {"b": 1}, r"`\$a` in the PTX names no operand"),
        ("op $a;", lambda x: {"a": 1, "b": 1}, "does not use the operand `b`"),
        ("op $pred;", lambda x: {"pred": True}, "option of inline_ptx"),
        ("op $a;", lambda x: {"a": "i32"}, "`a` cannot be 'i32'"),
        ("op $a;", lambda x: {"a": 1 << 64}, "64 bits"),
        ("op $a;", lambda x: {"a": x[0], "updates": "a"}, "not a Var"),
        ("op $a;", lambda x: {"a": 1, "updates": "b"}, "not the name of an operand"),
        ("op $a;", lambda x: {"a": registers(3, "f16")}, "do not fill 32-bit registers"),
        ("op $a[2];", lambda x: {"a": registers(4, "f16")}, "`a` has 2 registers"),
        ("op $a[0];", lambda x: {"a": x[0]}, "not a list"),
        ("op $a;", lambda x: {"a": x, "pure": True}, "uses no memory"),
        ("op $a;", lambda x: {"a": 1, "pure": True}, "does nothing"),
        ("op $a;", lambda x: {"a": cute.local_tile(x, 5, 0)}, "partly in the overhang"),
        ("op $a;", lambda x: {"a": 1, "pred": registers(2, "bool")}, "one bool"),
        ("op $a;", lambda x: {"a": 1, "model": lambda b: b}, "does not fit the operands"),
        ("op $a;", lambda x: {"a": 1, "model": 3}, "a Python function"),
        ("op;", lambda x: {"arch": "sm_100"}, "needs sm_100 or later"),
        (
            "op $a, $b;",
            lambda x: {"a": registers(2), "b": registers(3), "elementwise": True},
            "match",
        ),
    ],
)
def test_mistakes_in_text_and_operands(ptx, operands, message):
    with pytest.raises(cute.TraceError, match=message) as caught:
        launch(lambda x: ptx_call(ptx, **operands(x)))
    assert caught.value.line.text == "return cute.inline_ptx(ptx, **operands)"


def test_an_instruction_without_a_model_only_fails_when_executed():
    def body(x):
        cute.inline_ptx("pmevent 1;", pred=x[0] == 1)
        if x[0] == 2:
            cute.inline_ptx("pmevent 2;")
        x[1] = 7

    x = np.zeros(32, np.int32)
    launch(body, x)
    assert x[1] == 7
    for flag in (1, 2):
        with pytest.raises(cute.SimulationError, match=f"(?s)has no model.*pmevent {flag}"):
            launch(body, np.full(32, flag, np.int32))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda p: 1 // 0, r"raised ZeroDivisionError at test_inline_ptx.py:\d+"),
        (lambda p: np.zeros(31, int), r"shape \(31,\) for `y`, which needs \(32,\)"),
        (lambda p: None, "returned 0 values, not 1"),
        (lambda p: (1, 2), "returned 2 values, not 1"),
        (lambda p: np.zeros(32), "float64 values for `y`"),
        (lambda p: p.write(1), "only reads"),
        (lambda p: p.read(3), "3 elements"),
        (lambda p: p.read(offset=128), "out of bounds"),
        (lambda p: p.read(offset=2), "misaligned"),
    ],
)
def test_mistakes_in_models(model, message):
    def body(x):
        ptx_call("ld.global.b32 $y, [$p];", y=cute.int32, p=x, model=model)

    with pytest.raises(cute.SimulationError, match=message) as caught:
        launch(body)
    assert caught.value.line.text == "return cute.inline_ptx(ptx, **operands)"


def test_a_model_can_ask_for_the_running_lanes():
    def body(x):
        t = cute.thread_idx().x
        if t < 3:
            x[t] = cute.inline_ptx(
                "activemask.b32 $m;", m=cute.int32, model=lambda active: active @ 2 ** np.arange(32)
            )

    x = np.zeros(32, np.int32)
    launch(body, x)
    assert x[:4].tolist() == [7, 7, 7, 0]


def test_a_model_written_inside_a_kernel_is_plain_python():
    def body(x):
        def count_bits(word):
            counts = []
            for value in word.tolist():
                count = 0
                while value:
                    count, value = count + value % 2, value // 2
                counts.append(max(count, 0) if count and value == 0 else 0)
            return counts

        t = cute.thread_idx().x
        x[t] = cute.inline_ptx("popc.b32 $n, $word;", n=cute.int32, word=t, model=count_bits)

    x = np.zeros(32, np.int32)
    launch(body, x)
    assert x.tolist() == [lane.bit_count() for lane in range(32)]


def test_a_variable_of_any_type_can_be_updated(nvrtc):
    def body(x):
        for i, dtype in enumerate(ALL_DTYPES):
            kind = "pred" if dtype is cute.bool_ else f"b{max(dtype.bits, 16)}"
            v, new = cute.Var(dtype(x[0])), dtype(x[0] + 1)
            ptx = f"mov.{kind} $v, $new;"
            cute.inline_ptx(ptx, v=v, new=new, updates="v", model=lambda v, new: new)
            x[i + 1] = cute.int32(v.value)

    x = np.zeros(32, np.int32)
    launch(body, x, threads=1)
    assert x.tolist() == [0] + [1] * len(ALL_DTYPES) + [0] * (31 - len(ALL_DTYPES))
    assert "mov.pred" in compiled(body).asm["ptx"]


def test_an_aligned_instruction_needs_the_whole_warp():
    def body(x):
        ptx = "movmatrix.sync.aligned.m8n8.trans.b16 $d, $a;"
        cute.inline_ptx(ptx, d=cute.int32, a=x[0], pred=cute.thread_idx().x < 8, model=lambda a: a)

    with pytest.raises(cute.SimulationError, match="lanes 8-31 do not execute"):
        launch(body)


def test_a_changed_text_or_model_is_never_stale():
    ptx, step = "add.s32 $y, $k, 0;", 1

    def add(k):
        return k + step

    model = add

    @cute.kernel
    def kernel(x, other):
        x[0] = cute.inline_ptx(ptx, y=cute.int32, k=10, model=model)
        x[1] = cute.inline_ptx(ptx, y=cute.int32, k=20, model=other)

    def results(other):
        x = np.zeros(2, np.int32)
        kernel.launch(x, other, grid=1, block=1)
        return x.tolist()

    def times(factor):
        return lambda k: k * factor

    assert [results(times(2)), results(times(3))] == [[11, 40], [11, 60]]
    step = 2
    assert results(times(3)) == [12, 60]
    model = times(5)
    assert results(times(3)) == [50, 60]
    ptx = "add.s32 $y, $other, 0;"
    with pytest.raises(cute.TraceError, match="names no operand"):
        results(times(3))
