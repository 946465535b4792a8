"""Emitted kernels compile, and come out as the machine code that they are meant to."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cute_py.atoms import (
    Instruction,
    TensorMapFormat,
    barrier as sync,
    cp_async,
    ldmatrix,
    load_store,
    mbarrier,
    mma_sync,
    setmaxnreg,
    stmatrix,
    tma,
    warp,
    wgmma,
)
from cute_py.emit import emit_cuda, nvdisasm
from cute_py.errors import CompileError, SourceLine
from cute_py.ir import (
    TRUE,
    Address,
    Const,
    Declare,
    Facts,
    GlobalBuffer,
    Parameter,
    Read,
    Registers,
    SharedBuffer,
    Special,
    Symbol,
    TensorMap,
    Write,
    build,
    cast,
)
from cute_py.tensor import (
    ALL_DTYPES,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int8,
    int32,
    int64,
    uint8,
    uint16,
)
from tests.ir.building import call, for_each, for_range, fragment, lowered, number, op

OUT, N = GlobalBuffer("out", float32), Parameter("n", int32, Facts(0))
MAP = TensorMap("map", TensorMapFormat(bfloat16, (64, 64), 128))
TILE, THREAD = SharedBuffer("tile", bfloat16, 1024, 32768, 1024), Special("tid.x", int32, Facts(0))
NUMBERS = [dtype for dtype in ALL_DTYPES if dtype is not bool_]


def source(body, arch="sm_90a", parameters=(), **fields):
    parameters = [OUT, N, MAP, *parameters]
    return emit_cuda(lowered(body, parameters, arch=arch, shared=[TILE], written={OUT}, **fields))


def at(space, dtype, offset=THREAD):
    return Address(OUT if space == "global" else TILE, dtype, number(offset))


def store(value, offset=THREAD):
    address = at("global", value.dtype, offset)
    return call(load_store.store("global", value.dtype, 1), address=address, value=value)


def store_all(registers):
    count = 16 // registers.dtype.bytes

    def piece(i):
        start = op("mul", i, count)
        address = at("global", registers.dtype, op("add", op("mul", THREAD, registers.size), start))
        instruction = load_store.store("global", registers.dtype, count)
        return [call(instruction, address=address, value=fragment(registers, count, start))]

    return for_each(registers.size // count, piece)


def converted(acc, dtype):
    out, x = Registers("result", dtype, acc.size), Symbol("x", acc.dtype)
    loop = for_each(acc.size, lambda i: [Read(x, acc, i), Write(out, cast(x, dtype), i)])
    return [Declare(out), loop, store_all(out)]


def opcodes(binary):
    try:
        sass = nvdisasm.disassemble(binary.cubin)
    except CompileError:
        pytest.skip("needs nvdisasm")
    return re.findall(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]+)", sass)


def test_loads_and_stores_of_every_type_and_width(nvrtc):
    body = []
    for dtype in NUMBERS:
        for count in (
            size // dtype.bytes for size in {dtype.bytes, 4, 8, 16} if size >= dtype.bytes
        ):
            for space in ("global", "shared"):
                registers, address = Registers("r", dtype, count), at(space, dtype, cast(N, int64))
                value = Symbol("x", dtype) if count == 1 else fragment(registers)
                operands = {"guard": op("lt", THREAD, N), "address": address, "value": value}
                body += [Declare(registers), call(load_store.load(space, dtype, count), **operands)]
                body += [call(load_store.store(space, dtype, count), **operands)]
    binary = nvrtc.compile_cuda(source(body, "sm_75").text, "sm_75")
    assert "st.shared.v2.b64" in binary.ptx
    assert binary.stack_bytes == 0


def test_every_other_instruction(nvrtc):
    d, half, a = Registers("d", float32, 8), Registers("h", float16, 8), Registers("a", float16, 8)
    shared, elected, lane = at("shared", bfloat16), Symbol("e", bool_), Symbol("lane", int32)
    barrier = {"barrier": TILE}
    plain = [sync.SYNC_THREADS, sync.SYNC_WARP, sync.CLUSTER_WAIT, sync.FENCE_PROXY_ASYNC]
    plain += [sync.cluster_arrive(True), sync.cluster_arrive(False), mbarrier.INIT_FENCE]
    plain += [setmaxnreg.set_max_registers(232, True), cp_async.COMMIT, cp_async.wait(1)]
    plain += [tma.STORE_COMMIT, tma.store_wait(0, True), wgmma.FENCE, wgmma.COMMIT, wgmma.wait(0)]
    calls = [
        *map(call, plain),
        call(warp.ELECT, elected=elected),
        call(warp.FIRST_LANE, result=lane, value=Special("cluster_ctarank", int32)),
        *(call(x, id=1, threads=128) for x in (sync.BARRIER_SYNC, sync.BARRIER_ARRIVE)),
        call(mbarrier.INIT, elected, arrivals=1, **barrier),
        call(mbarrier.ARRIVE, **barrier),
        call(mbarrier.ARRIVE_REMOTE, rank=lane, **barrier),
        *(call(x, bytes=N, **barrier) for x in (mbarrier.EXPECT, mbarrier.ARRIVE_EXPECT)),
        *(call(mbarrier.WAIT, parity=parity, **barrier) for parity in (0, 1)),
        call(tma.PREFETCH_MAP, map=MAP),
    ]
    for bits in (32, 64, 128):
        copy = cp_async.async_copy(bfloat16, bits).instruction
        calls.append(call(copy, dst=shared, src=at("global", bfloat16), read=N))
    for rank in range(1, 6):
        box = {"map": MAP, **{f"x{i}": N for i in range(rank)}}
        calls.append(call(tma.load(rank, False), dst=shared, **box, **barrier))
        calls.append(
            call(tma.load(rank, True), dst=shared, mask=Const(3, uint16), **box, **barrier)
        )
        calls.append(call(tma.store(rank), src=shared, **box))
    for count in (1, 2, 4):
        for atom in (f(float16, count, t) for f in (ldmatrix, stmatrix) for t in (False, True)):
            calls.append(call(atom.instruction, address=shared, value=fragment(a, 2 * count)))
        calls.append(
            call(ldmatrix(float32, count).instruction, address=shared, value=fragment(d, count))
        )
    for dtype, acc in ((bfloat16, d), (float16, d), (float16, half)):
        for k in (8, 16):
            operands = {"d": fragment(acc, 4), "a": fragment(a, k // 2), "b": fragment(a, k // 4)}
            calls.append(call(mma_sync(dtype, acc.dtype, k).instruction, **operands))
        for first in ({"a": fragment(a)}, {"a_low": N, "a_high": 64}):
            multiply = wgmma.multiply(
                wgmma.warpgroup_mma(dtype, 16, acc.dtype, "a" in first), False, True
            )
            calls.append(
                call(multiply, d=fragment(acc), **first, b_low=N, b_high=64, accumulate=TRUE)
            )
    text = source([Declare(d), Declare(half), Declare(a), *calls]).text
    assert nvrtc.compile_cuda(text, "sm_90a").cubin
    assert "__launch_bounds__(128, 1)" in text
    assert all(f" {x.instruction.name}(" in text for x in calls)


def test_an_instruction_with_several_results(nvrtc):
    ptx = "mov.u32 $int, %laneid;\ncvt.s8.s32 $small, $int;\nsetp.lt.and.s32 $flag, $int, $n, $p;"
    custom = Instruction("norm", ptx, outputs=("int", "small", "flag"))
    results = {"int": Symbol("a", int32), "small": Symbol("b", int8), "flag": Symbol("c", bool_)}
    body = [call(custom, op("lt", N, 5), n=N, p=op("lt", N, 3), **results)]
    body += [store(cast(x, int32)) for x in results.values()]
    assert "%laneid" in nvrtc.compile_cuda(source(body).text, "sm_90a").ptx
    with pytest.raises(CompileError, match="names no operand"):
        source([call(custom, **results)])


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90a"])
def test_every_cast_and_operation_compiles(nvrtc, arch):
    parameters = [Parameter("p", dtype) for dtype in ALL_DTYPES]
    values = [cast(x, dtype) for x in parameters for dtype in ALL_DTYPES]
    for x in parameters:
        if x.dtype.is_integer or x.dtype in (float32, float64):
            other = cast(N, x.dtype)
            values += [build(name, x, other) for name in ("floordiv", "mod", "min", "max", "mul")]
            values += [build("abs", x), build("min", x, Const(x.dtype.max // 2, x.dtype))]
    body = [store(cast(x, uint8) if x.dtype is bool_ else x) for x in values]
    binary = nvrtc.compile_cuda(source([*body, store(TILE)], arch, parameters).text, arch)
    assert "warning" not in binary.log
    assert ("cvt.rn.satfinite.e4m3x2.f32" in binary.ptx) == (arch == "sm_90a")


def hopper_mainloop():
    acc = Registers("acc", float32, 128)
    multiply = wgmma.multiply(wgmma.warpgroup_mma(bfloat16, 256), False, False)

    def step(k):
        def one(i):
            low = op("add", op("floordiv", TILE, 16), op("mul", i, 2))
            halves = {"a_low": low, "a_high": 64, "b_low": op("add", low, 512), "b_high": 64}
            accumulate = op("or", op("lt", 0, k), op("lt", 0, i))
            return [call(multiply, d=fragment(acc), **halves, accumulate=accumulate)]

        wait = call(mbarrier.WAIT, barrier=TILE, parity=op("mod", k, 2))
        return [wait, call(wgmma.FENCE), for_each(4, one), call(wgmma.COMMIT), call(wgmma.wait(1))]

    tile = [Declare(acc), for_range(N, step), call(wgmma.wait(0)), *converted(acc, bfloat16)]
    return [for_range(N, lambda _: tile)]


def test_a_wgmma_mainloop_stays_asynchronous_and_converts_in_pairs(nvrtc):
    binary = nvrtc.compile_cuda(source(hopper_mainloop()).text, "sm_90a")
    assert (binary.serialized_wgmma, binary.spill_bytes, binary.stack_bytes) == ((), 0, 0)
    found = opcodes(binary)
    assert any(opcode.startswith("HGMMA.64x256x16") for opcode in found)
    assert found.count("F2FP.BF16.F32.PACK_AB") == 64
    assert "PRMT" not in found


def test_fragments_go_from_ldmatrix_to_mma_untouched(nvrtc):
    a, acc = Registers("a", float16, 16), Registers("acc", float32, 8)

    def step(i):
        start = op("mul", i, 8)
        load = call(
            ldmatrix(float16).instruction,
            address=at("shared", float16, start),
            value=fragment(a, 8, start),
        )
        operands = {"d": fragment(acc, 4, op("mul", i, 4)), "b": fragment(a, 4, start)}
        return [load, call(mma_sync(float16).instruction, a=fragment(a, 8, start), **operands)]

    body = [Declare(a), Declare(acc), for_each(2, step), *converted(acc, float16)]
    found = opcodes(nvrtc.compile_cuda(source(body, "sm_80").text, "sm_80"))
    assert found.count("HMMA.16816.F32") == 2
    assert found.count("F2FP.PACK_AB") + found.count("F2FP.F16.F32.PACK_AB") == 4
    assert not [opcode for opcode in found if opcode.startswith(("PRMT", "LOP"))]


def test_any_name_or_file_name_is_safe(nvrtc):
    wishes = [
        "int",
        "threadIdx",
        "store_global_s32",
        "größe",
        "行",
        "__global__",
        "NULL",
        "n",
        "min",
    ]
    wishes += ["CUDART_VERSION", "shared", "x; y", "wrapping_add", "example_kernel", "row"]
    values = [
        op("min", op("add", cast(cast(N, uint16), int32), i + 1), N) for i in range(len(wishes))
    ]
    body = [store(value) for value in values]
    body[0].line = SourceLine("odd\n#error \u2028name\\", 1)
    emitted = source(body, names=dict(zip(values, wishes, strict=True)))
    assert emitted.text.isascii()
    assert "const int row = " in emitted.text
    assert f".entry {emitted.entry}(" in nvrtc.compile_cuda(emitted.text, "sm_90a").ptx


def test_the_text_does_not_depend_on_the_process():
    script = "import tests.emit.test_instructions as t; print(t.source(t.hopper_mainloop()).text)"
    environment = {**os.environ, "PYTHONHASHSEED": "12345"}
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", script]
    other = subprocess.run(command, cwd=root, env=environment, capture_output=True, check=True)
    assert other.stdout.decode().splitlines()[:-1] == source(hopper_mainloop()).text.splitlines()
