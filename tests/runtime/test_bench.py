"""`cute.bench`, on a driver whose clock the tests control, and briefly on a GPU."""

import math
import subprocess
import sys

import numpy as np
import pytest

import cute_py as cute
from cute_py.runtime.tuning.bench import RotatingBuffers

QUICK = {"turn_seconds": 0.02, "rounds": 3}


def taking(fake, seconds):
    return lambda *arguments: fake.work(lambda: seconds)


def on_gpu(count=256):
    return cute.to_device(np.arange(count, dtype=np.float32))


@pytest.mark.parametrize("seconds", [5e-6, 2e-3])
def test_times_are_per_call_and_only_short_calls_are_replayed(clocked, seconds):
    candidates = {"slow": taking(clocked, 2 * seconds), "quick": taking(clocked, seconds)}
    times = cute.bench(candidates, on_gpu(), **QUICK)
    assert dict(times) == pytest.approx({"slow": 2 * seconds, "quick": seconds})
    assert times.control == pytest.approx(1)
    assert bool(clocked.arguments_of("cuGraphLaunch")) == (seconds < 1e-4)
    rows = [line.split() for line in str(times).splitlines()]
    assert rows[2] == ["quick", f"{seconds * 1e6:.2f}", "2.000"]
    assert rows[3][:2] == ["slow", "(control)"]


def test_nobody_profits_from_the_clock_that_a_cool_candidate_leaves(clocked):
    cool_until = [0.0]

    def cool():
        cool_until[0] = clocked.now + 0.1
        return 1e-3

    candidates = {
        "hot": lambda: clocked.work(lambda: 0.8e-3 if clocked.now < cool_until[0] else 1e-3),
        "cool": lambda: clocked.work(cool),
    }
    assert cute.bench(candidates)["hot"] == pytest.approx(1e-3)


@pytest.mark.parametrize("phase", [0, 0.3, 0.6])
def test_a_clock_that_swings_once_a_second_favours_nobody(clocked, phase):
    def swinging():
        clocked.work(lambda: 1e-3 * (1 + 0.05 * math.sin(2 * math.pi * (clocked.now + phase))))

    times = cute.bench({"first": swinging, "second": swinging})
    assert [times["first"] / times["second"], times.control] == pytest.approx([1, 1], abs=0.005)


def test_a_candidate_that_cannot_be_captured_is_timed_and_named(clocked):
    def waits():
        if clocked.capture is not None:
            raise RuntimeError("not permitted when stream is capturing")
        clocked.work(lambda: 3e-5)

    times = cute.bench({"plain": taking(clocked, 1e-5), "waits": waits}, **QUICK)
    assert dict(times) == pytest.approx({"plain": 1e-5, "waits": 3e-5})
    assert "waits could not be captured" in str(times)
    assert clocked.capture is None


def test_copies_rotate_past_the_cache_and_given_sets_are_used_as_they_are(clocked):
    seen = {}

    def candidate(x):
        seen[id(x)] = x
        clocked.work(lambda: 1e-3)

    x, y = on_gpu(), on_gpu()
    assert "L2" not in str(cute.bench(candidate, x, **QUICK))
    assert len(seen) * 1024 == 3 * 4096 and id(x) not in seen
    assert all(cute.to_host(copy).numpy().tolist() == list(range(256)) for copy in seen.values())
    seen.clear()
    assert "L2" in str(cute.bench(candidate, inputs=[(x,), (y,)], **QUICK))
    assert set(seen) == {id(x), id(y)}


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((print, np.ones(3)), {}, "on cpu"),
        (([print],), {}, "not a list"),
        (({},), {}, "dict of functions"),
        ((print,), {"rounds": 0}, "0 rounds"),
        ((print,), {"inputs": []}, "list of tuples"),
        ((print,), {"inputs": [np.ones(3)]}, "list of tuples"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises(cute.LaunchError, match=message):
        cute.bench(*arguments, **options)


@pytest.mark.gpu
def test_copies_keep_aliases_strides_and_alignment(torch):
    whole = torch.arange(600, device="cuda", dtype=torch.float16)
    given = whole[3:403].view(20, 20).T, (whole[400:], 7), whole[:0]
    (a, (b, seven), empty), _ = RotatingBuffers(given).replicate()
    assert torch.equal(a, given[0]) and torch.equal(b, whole[400:]) and a.stride() == (1, 20)
    assert (a.data_ptr() % 256, b.data_ptr() - a.data_ptr(), seven, len(empty)) == (6, 794, 7, 0)
    assert a.data_ptr() != given[0].data_ptr()


@pytest.mark.gpu
def test_torch_candidates_on_a_side_stream(torch):
    x = torch.ones(2**20, device="cuda")
    candidates = {
        "once": lambda x: x + 1,
        "four times": lambda x: x + 1 + 1 + 1 + 1,
        "waits": lambda x: x.sum().item(),
        "random": torch.rand_like,
    }
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        times = cute.bench(candidates, x, graph=True, **QUICK)
    assert min(times.values()) > 1e-6, times
    assert "waits could not" in str(times) and "once could not" not in str(times), times
    assert 0.4 < torch.rand(10000, device="cuda").mean().item() < 0.6


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cute_py", "cupy"])
def test_graphs_without_torch(library):
    pytest.importorskip(library)
    program = f"""
import sys, numpy as np, cute_py as cute, {library}
a = {"cupy.asarray" if library == "cupy" else "cute.to_device"}(np.ones((1024, 1024), np.float16))
print(cute.bench(cute.matmul, a, a, turn_seconds=0.02, rounds=1, graph=True))
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert b"CUDA graphs" in done.stdout and not done.returncode, (done.stdout, done.stderr)
