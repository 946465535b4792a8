"""The simulator against what a GPU gave."""

import numpy as np
import pytest

import cute_py.sim  # noqa: F401 (registers the models)
from cute_py.ir import Call, walk
from cute_py.runtime.plan.plan import LaunchPlan
from cute_py.runtime.targets import target_on
from cute_py.sim.machine.execution import MODELS
from tests.recordings.probes import PROBES
from tests.recordings.recording import CASES, FILE, Recording, agree, as_bytes, differences

RECORD_AGAIN = "run `python -m tests.recordings.record tests/data` on a Hopper GPU"
NOT_RECORDED = {
    "breakpoint": "it stops only the simulator",
    "printf": "its result is text, which tests/dsl/ops/test_printf.py checks on a GPU",
    "bulk_prefetch": "it has no result, and tests/tile/test_long_rows.py runs it on a GPU",
    "tma_prefetch": "it has no result, and tests/ops/gemm/test_epilogues.py runs it on a GPU",
    "mbarrier_inval": "it has no result, and tests/dsl/ops/test_scopes.py runs it on a GPU",
    **dict.fromkeys(
        ("bulk_reduce", "tma_reduce"), "tests/dsl/ops/test_bulk_reduce.py checks each form on a GPU"
    ),
    **dict.fromkeys(
        ("inline_ptx", "custom_mma", "custom_copy"), "users write both the PTX and its model"
    ),
}


@pytest.fixture(scope="module")
def recording():
    if not FILE.exists():
        pytest.skip(f"there is no {FILE.name}: {RECORD_AGAIN}")
    return Recording.load(FILE)


@pytest.mark.parametrize("name", CASES)
def test_the_simulator_gives_what_the_gpu_gave(recording, name):
    case = CASES[name]()
    assert recording.digests.get(name) == case.digest(), f"new or changed: {RECORD_AGAIN}"
    assert not differences(case, recording.outputs[name])


def test_the_recording_is_of_a_gpu(recording):
    assert recording.machine.get("arch") == "sm_90a"


def families(case):
    call = case.host._defer(*case.tensors("cpu"))
    launches = LaunchPlan(call.function, call.arguments, target_on(None)).launches
    statements = (x for launch in launches for x in walk(launch.kernel.body))
    return {x.instruction.family for x in statements if isinstance(x, Call)}


def test_every_family_has_a_case_or_a_reason():
    covered = set().union(*(families(make()) for make in CASES.values()))
    assert set(MODELS) - covered == set(NOT_RECORDED)


def test_a_flipped_bit_is_found_in_a_saved_recording(tmp_path):
    case, path = CASES["peer_memory"](), tmp_path / FILE.name
    Recording({}, {"case": case.digest()}, {"case": as_bytes(case.run("cpu"))}, {}).save(path)
    recorded = Recording.load(path).outputs["case"]
    assert not differences(case, recorded)
    recorded[-4] ^= 1
    assert differences(case, recorded) == [
        "output 1 (int32), 1 of 128: at (3, 31) the GPU has 1, the simulator 0"
    ]


def test_only_nans_and_bounded_errors_may_differ():
    ours, theirs = np.float32([[0.0, np.nan, 1, 1, np.inf], [-0.0, -np.nan, 1.25, 2, 9]])
    assert agree(ours, theirs).tolist() == [False, True, False, False, False]
    assert agree(ours, theirs, lambda y: y / 2).tolist() == [True, True, True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CASES, *PROBES])
def test_every_case_and_probe_compiles_and_launches(nvrtc, fake_driver, name):
    PROBES[name]() if name in PROBES else CASES[name]().run("cuda")
    assert fake_driver.launches
