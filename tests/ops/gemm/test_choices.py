"""The generated candidates of the Hopper GEMM, and the choice among them."""

import random
import warnings

import numpy as np
import pytest

import cute_py as cute
from cute_py.hardware import Target
from cute_py.ops.gemm import hopper, small
from cute_py.ops.gemm.dispatch import matmul_with
from cute_py.ops.gemm.tuning import heuristic
from cute_py.ops.gemm.tuning.candidates import candidates
from cute_py.ops.gemm.tuning.cost_model import nanoseconds
from cute_py.ops.gemm.tuning.workload import Kind, Sizes, kind_of
from cute_py.pipeline import vector_ready
from tests.devices import on_each_device
from tests.ops.gemm.epilogues import CASES, Case, check_epilogue
from tests.ops.gemm.products import FORMS, check, on_each_path, operand, pair

H100 = Target("sm_90a")
H200 = H100._replace(bandwidth=4_814_000_000_000)
LAYER = Kind(cute.bfloat16, H100)


def candidate(draw, pick=lambda table: np.ones(len(table), bool)):
    """Return a `matmul` that takes a random one of the candidates which `pick` marks."""
    share = draw.random()

    def solve(problem):
        problem = problem.with_operands(vector_ready)
        kind = kind_of(problem)
        rows = np.flatnonzero(pick(candidates(kind)))
        row = rows[int(share * len(rows))]
        hopper.gemm(problem, candidates(kind).config(row, kind, Sizes(64, 64, 1)))

    return matmul_with(solve)


def seeds(quick, slow, gpu):
    return [
        *(pytest.param("cpu", x, marks=[pytest.mark.slow] * (x >= quick)) for x in range(slow)),
        *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in range(gpu)),
    ]


@pytest.mark.parametrize(("device", "seed"), seeds(8, 100, 100))
def test_any_candidate_is_right(device, seed):
    draw = random.Random(seed)
    dtype = draw.choice(["bf16", "bf16", "f16", "e4m3"])
    forms = draw.choices(FORMS[:3], (5, 3, 1), k=4)
    largest = 300 if device == "cpu" else 2000
    m, n, k = (draw.choice((2, 8, 16)) * draw.randrange(1, largest // 16) for _ in "mnk")
    operands = pair(m, n, 3 * k, dtype, forms)
    with cute.target("sm_90a"):
        if seed % 2:
            case = CASES[draw.choice(list(CASES))]
            check_epilogue(device, candidate(draw), case, *operands, forms[2:])
        else:
            check(
                device,
                candidate(draw),
                *operands,
                draw.choice(["f32", "bf16"]) if dtype != "f16" else None,
                forms[3],
            )


def three_activations(x, shift, y):
    x += shift
    return x, cute.math.gelu(x) + y, cute.math.tanh(x), cute.RowReduction(x, "max")


def gate_gradients(x, gate, up):
    return x * up * cute.math.silu(gate), x * cute.math.silu(gate)


def five_vectors(x, a, b, c, d, e):
    return cute.math.gelu(x * a * b + c) * d + e


SPILL_CASES = CASES | {
    "three activations": Case(three_activations, None, (("n", "f32"), ("mn", "bf16"))),
    "gate gradients": Case(gate_gradients, None, (("mn", "bf16"),) * 2),
    "five vectors": Case(five_vectors, None, (("n", "f32"),) * 5),
}


@pytest.mark.slow
@pytest.mark.parametrize("consumers", [1, 2, 3])
@pytest.mark.parametrize("case", [None, *SPILL_CASES])
def test_the_largest_candidates_spill_no_registers(nvrtc, case, consumers):
    def largest(table):
        sums = table.m * table.n * (1 + table.ping_pong) * (table.consumers == consumers)
        return sums == sums.max()

    shapes = {"": (), "m": (512, 1), "n": (512,), "mn": (512, 512), "mh": (512, 256)}
    a, b = (
        cute.Tensor((512, 512), "bf16", x, dynamic=True) for x in (cute.RowMajor, cute.ColMajor)
    )
    options = {}
    if case:
        inputs = tuple(cute.Tensor(shapes[x], y, dynamic=True) for x, y in SPILL_CASES[case].inputs)
        options = {"epilogue": SPILL_CASES[case].function, "epilogue_inputs": inputs}
    draw = random.Random(0)
    for _ in range(3):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            cute.compile(candidate(draw, largest)(a, b, **options))
        assert not [str(x.message) for x in caught]


def chosen(kind, *sizes):
    return candidates(kind).config(heuristic.choose(kind, *sizes), kind, sizes)


@pytest.mark.parametrize(("n", "k_tiles"), [(4096, 64), (768, 48), (18944, 56)])
def test_a_layer_has_few_kernels_that_are_near_the_best(n, k_tiles):
    counts = range(8, 4097, 8)
    rows = [heuristic.choose(LAYER, m, n, k_tiles, 1) for m in counts]
    assert len(set(rows)) <= 41
    losses = []
    for m, row in list(zip(counts, rows, strict=True))[::17]:
        times = nanoseconds(LAYER, Sizes(m, n, k_tiles), candidates(LAYER))
        losses.append(times[row] / times.min())
    assert np.mean(losses) < 1.015 and max(losses) < 1.1


@pytest.mark.parametrize("m", [16, 200, 3000])
def test_any_call_can_compile_all_of_a_layers_kernels_ahead(m):
    ahead = heuristic._alternatives(LAYER, m, 2304, 12, 1)
    assert {heuristic.choose(LAYER, x, 2304, 12, 1) for x in range(8, 4097, 8)} <= set(ahead)
    assert heuristic.choose(LAYER, m, 2304, 12, 1) in ahead[: 4 if m <= 64 else 24]


def test_a_choice_does_not_depend_on_earlier_ones():
    def choices(counts):
        heuristic.choose.cache_clear()
        heuristic._choices.cache_clear()
        heuristic._small_set.cache_clear()
        return {m: chosen(LAYER, m, 3072, 32, 1) for m in counts}

    counts = [8, 40, 200, 208, 1000, 4096, 9000]
    assert choices(counts) == choices(counts[::-1])


@pytest.mark.parametrize("sm_count", [1, 7, 78, 114, 132])
def test_any_number_of_sms_gets_a_choice_that_fits(sm_count):
    kind = LAYER._replace(target=H100._replace(sm_count=sm_count))
    for sizes in ((8, 8, 1, 1), (8, 512, 900, 1), (2**20, 2**20, 64, 1), (64, 64, 2, 5000)):
        config = chosen(kind, *sizes)
        assert cute.size(config.cluster) <= sm_count and config.cluster_shape[2] <= sizes[2]


def test_the_model_follows_the_devices_bandwidth_where_memory_limits():
    def times(*sizes):
        kinds = (LAYER._replace(target=x) for x in (H100, H200))
        return [nanoseconds(x, Sizes(*sizes), candidates(x)).min() for x in kinds]

    slower, faster = times(8, 28672, 128)
    assert 28672 * 8192 * 2 / H100.bandwidth * 1e9 < slower and 1.25 < slower / faster < 1.44
    assert times(8192, 8192, 128) == pytest.approx([times(8192, 8192, 128)[0]] * 2, rel=0.02)


@pytest.mark.parametrize(
    ("sizes", "streamed"),
    [
        ((16, 2048, 16, 64), "B"),  # experts, with one tile of tokens each
        ((1000, 1536, 64, 2), ""),  # Several tiles of tokens read each tile of B.
        ((896, 896, 1, 128), "C"),  # attention's scores, four times the L2 cache
        ((896, 896, 1, 32), ""),  # The next kernel may find these there.
    ],
)
def test_a_batch_evicts_first_only_what_is_used_once(sizes, streamed):
    config = chosen(LAYER._replace(is_batched=True), *sizes)
    policies = zip("BAC" if config.swaps else "ABC", config.evict, strict=True)
    assert "".join(name for name, policy in policies if policy == "first") == streamed


def test_a_batch_invariant_choice_never_splits_k():
    table = candidates(LAYER._replace(batch_invariant=True))
    assert (table.along_k == 1).all() and not table.splits_in_memory.any()
    usual = chosen(LAYER, 8, 512, 256, 1)
    assert usual.cluster_shape[2] > 1 or usual.splits != 1


@on_each_device
@on_each_path
@pytest.mark.parametrize(
    ("dtype", "sizes", "forms"),
    [
        ("bf16", (16, 16, 16), ("rows", "columns", "rows")),
        ("f16", (17, 5, 35), ("odd", "strided", "columns")),
        ("f32", (3, 20, 9), ("columns", "rows", "shifted")),
        ("f64", (8, 8, 8), ("rows", "rows", "rows")),
        ("s8", (16, 24, 40), ("rows", "rows", "rows")),
    ],
)
def test_batches_of_small_matrices(monkeypatch, device, arch, dtype, sizes, forms):
    tiles = []
    solve = small.gemm
    monkeypatch.setattr(small, "gemm", lambda x, tile: tiles.append(tile) or solve(x, tile))
    m, n, k = sizes
    a, b = operand((141, m, k), dtype, forms[0], 1), operand((141, k, n), dtype, forms[1], 2)
    with cute.target(arch):
        check(device, cute.matmul, a, b, "s32" if dtype == "s8" else dtype, forms[2])
    assert tiles
