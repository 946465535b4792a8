"""Which targets have each instruction, with the assembler as the witness."""

import itertools

import pytest

import cute_py as cute
from cute_py import atoms, bfloat16, float16, float32, float64, int8, int32, int64, uint16
from cute_py.atoms import (
    FOLLOW_PREVIOUS,
    async_store,
    atomic,
    barrier as sync,
    cp_async,
    mbarrier,
    setmaxnreg,
    tma,
    tma_im2col,
    warp,
    wgmma,
)
from cute_py.emit import emit_cuda
from cute_py.hardware import Requirement
from cute_py.ir import (
    Address,
    Declare,
    Fragment,
    GlobalBuffer,
    Parameter,
    Registers,
    SharedBuffer,
    Symbol,
    TensorMap,
    cast,
)
from tests.atoms.test_products import REGISTER_ATOMS
from tests.ir.building import call, fragment, lowered, number

TARGETS = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_100f", "sm_120a"]
N, DATA = Parameter("n", int32), GlobalBuffer("data", float32)
TILE = SharedBuffer("tile", bfloat16, 0, 8192, 1024)
MAP = TensorMap("map", atoms.TensorMapFormat(bfloat16, (64, 64, 1), 128))


def at(dtype, space="shared"):
    return Address(DATA if space == "global" else TILE, dtype, number(0))


def held(dtype, count):
    return fragment(Registers("held", dtype, count))


def synchronisation():
    plain = [sync.SYNC_THREADS, sync.SYNC_WARP, sync.CLUSTER_WAIT, sync.cluster_arrive(True)]
    plain += [sync.FENCE_PROXY_ASYNC, mbarrier.INIT_FENCE, FOLLOW_PREVIOUS]
    plain += [setmaxnreg.set_max_registers(40, False), cp_async.COMMIT, cp_async.wait(1)]
    plain += [tma.STORE_COMMIT, tma.store_wait(0, True), wgmma.FENCE, wgmma.COMMIT, wgmma.wait(0)]
    yield from map(call, plain + [atomic.fence("acq_rel", scope) for scope in atomic.SCOPES])
    yield call(mbarrier.ARRIVE_EXPECT, barrier=TILE, bytes=N)
    yield call(mbarrier.ARRIVE_REMOTE, barrier=TILE, rank=N)
    yield call(mbarrier.WAIT, barrier=TILE, parity=N)
    yield call(warp.redux("min", int32), result=Symbol("least", int32), value=N)


def copies():
    tile, box = at(bfloat16), {"map": MAP, "x0": N, "x1": N, "x2": N}
    for bits in (32, 128):
        copy = atoms.async_copy(bfloat16, bits).instruction
        yield call(copy, dst=tile, src=at(bfloat16, "global"), read=N)
    for factory in (atoms.ldmatrix, atoms.stmatrix):
        yield call(factory(bfloat16).instruction, address=tile, value=held(bfloat16, 8))
    yield call(async_store(32), address=tile, rank=N, value=N, barrier=TILE)
    yield call(tma.PREFETCH_MAP, map=MAP)
    yield call(tma.load(3, True, "first"), dst=tile, barrier=TILE, mask=cast(N, uint16), **box)
    yield call(tma_im2col.load(3, False), dst=tile, barrier=TILE, o0=cast(N, uint16), **box)
    yield call(tma.store(3, "last"), src=tile, **box)


def atomics():
    dtypes = (int8, float16, bfloat16, int32, float32, int64, float64)
    cases = itertools.product(("ld", "add", "min", "cas"), dtypes, ("global", "shared"))
    for operation, dtype, space in (case for case in cases if atomic.supports(*case[:2])):
        for count in {1, *(atomic.widest(operation, dtype, space, arch) for arch in TARGETS)}:
            names = {"ld": [], "cas": ["expected", "value"]}.get(operation, ["value"])
            operands = dict.fromkeys(names, cast(N, dtype) if count == 1 else held(dtype, count))
            old = Symbol("old", dtype) if count == 1 else held(dtype, count)
            instruction = atomic.atomic(operation, space, dtype, count, "acquire", "gpu", True)
            yield call(instruction, address=at(dtype, space), old=old, **operands)


def products():
    sparse = [atoms.sparse_mma_sync("bf16"), atoms.sparse_mma_sync("f16", "f16")]
    for atom in itertools.chain(*REGISTER_ATOMS.values(), sparse):
        yield call(
            atom.instruction,
            a=held(atom.dtype_a, cute.size(atom.layout_a, 1)),
            b=held(atom.dtype_b, cute.size(atom.layout_b, 1)),
            d=held(atom.dtype_c, cute.size(atom.layout_c, 1)),
            **({"metadata": held(uint16, 2)} if atom in sparse else {}),
        )


def source(calls, arch):
    operands = (operand for x in calls for operand in x.operands.values())
    registers = dict.fromkeys(x.registers for x in operands if isinstance(x, Fragment))
    body = [*map(Declare, registers), *calls]
    return emit_cuda(lowered(body, [N, DATA, MAP], arch=arch, shared=[TILE], written={DATA})).text


def every_call():
    return [*synchronisation(), *copies(), *atomics(), *products()]


@pytest.mark.parametrize("arch", TARGETS)
def test_a_target_assembles_all_that_it_is_said_to_have(nvrtc, arch):
    calls = [x for x in every_call() if x.instruction.requires.met_by(arch)]
    ptx = nvrtc.compile_cuda(source(calls, arch), arch).ptx
    assert ("setmaxnreg" in ptx, "wgmma" in ptx) == (arch[-1] in "af", arch == "sm_90a")


@pytest.mark.slow
@pytest.mark.parametrize("arch", TARGETS)
def test_a_target_assembles_nothing_that_it_is_said_to_lack(nvrtc, arch):
    for lacking in (x for x in every_call() if not x.instruction.requires.met_by(arch)):
        with pytest.raises(cute.CompileError, match="did not accept"):
            nvrtc.compile_cuda(source([lacking], arch), arch)


@pytest.mark.parametrize(
    ("least", "admitted", "text"),
    [
        ("sm_100", "sm_100 sm_100a sm_100f sm_103f sm_120a", "sm_100 or later"),
        ("sm_100a", "sm_100a", "sm_100a"),
        ("sm_100f", "sm_100a sm_100f sm_103f", "sm_100 to sm_109 with the suffix a or f"),
        ("sm_103f", "sm_103f", "sm_103 to sm_109 with the suffix a or f"),
    ],
)
def test_a_suffix_narrows_a_least_architecture(least, admitted, text):
    targets = ["sm_90a", "sm_100", "sm_100a", "sm_100f", "sm_103f", "sm_120a"]
    assert [
        arch for arch in targets if Requirement.at_least(least).met_by(arch)
    ] == admitted.split()
    assert str(Requirement.at_least(least)) == text


@pytest.mark.parametrize("arch", ["sm_70", "sm_80a", "sm_90f", "hopper"])
def test_a_target_that_does_not_exist_is_refused(arch):
    with pytest.raises(cute.TraceError, match="not an architecture"), cute.target(arch):
        pass
