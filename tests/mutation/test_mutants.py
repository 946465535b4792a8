"""The simulator reports each broken barrier, wait, fence, atomic, count and stage index.

A mutant is reported if its launch raises a SimulationError under the default schedule, or the
case's next kernel does, by reading what the mutant left unwritten. Each case counts alone, so a
mutant must be reported in every specialisation of its kernel. mutants.py says what is changed. For
the counts, run `python -m tests.mutation.test_mutants`.
"""

import random
from collections import Counter

import pytest

import cute_py as cute
from cute_py import ir
from tests.mutation.kernels import cases
from tests.mutation.launches import launches_of
from tests.mutation.mutants import mutants_of

_HOPPER_STEP = "cute.gemm(mma, acc, tA[..., stage], tB[..., stage], acc, accumulate=accumulate)"
_SAME_ACCUMULATOR = (
    "After a tile's first stage, only wgmmas of one shape have touched the accumulator since the "
    "last fence, and A is in shared memory. PTX asks for no fence between such wgmmas."
)
# (case, *mutant.key): why that survivor is right on a GPU too.
HARMLESS = {
    (f"hopper/{case}", _HOPPER_STEP, "wgmma_fence", f"delete copy {copy}"): _SAME_ACCUMULATOR
    for case, copy in [
        ("deferred", "2 of 3"),
        ("deferred", "3 of 3"),
        ("deferred_one_buffer", "2 of 2"),
        ("immediate", "2 of 2"),
        ("immediate_one_buffer", "2 of 2"),
        ("direct_store", "2 of 2"),
        ("multicast", "2 of 2"),
        ("split_k", "2 of 2"),
        *((x, "2 of 2") for x in ("one_wave", "ping_pong", "rows_and_columns", "cluster_split")),
        ("fetched", "2 of 2"),
    ]
}
HARMLESS |= {
    (f"hopper/{case}", "pipeline.release() #2", "mbarrier_arrive empty", "delete"): (
        "No load follows the last stage of a block's only tile."
    )
    for case in ("one_wave", "cluster_split")
}
_BUFFER_WAIT = "cute.tma_store_wait(pending=0 if is_newest else store._buffers - 1, read=True)"
HARMLESS |= {
    ("hopper/one_wave", source, family, change + copy): (
        "Each subtile of a block's only tile has its own buffer."
    )
    for copy in ("", " copy 1 of 2", " copy 2 of 2")
    for source, family, change in [
        (_BUFFER_WAIT, "tma_store_wait", "delete"),
        (_BUFFER_WAIT, "tma_store_wait", "pending +1"),
        ("cute.sync_warpgroup()", "barrier_sync", "delete"),
    ]
}
HARMLESS["hopper/one_wave", "cute.tma_store_commit()", "tma_store_commit", "delete copy 1 of 2"] = (
    "No buffer is reused, and the last commit covers both stores."
)
_STAGES = "self.pipeline = kind(count, consumers, multicast=shared or False)"
HARMLESS |= {
    ("hopper/fetched", _STAGES, family, "delete"): "The fetcher's fence and barrier cover the ring."
    for family in ("mbarrier_init_fence", "sync_threads")
}
_FETCHER = "self._pipeline = cute.Pipeline(1, tiling.consumers)"
HARMLESS["hopper/fetched", _FETCHER, "sync_threads", "delete"] = (
    "The thread that made the fetcher's barriers then loads k-tiles, which consumers await first."
)
_SIGN_LOOP = "for _, left, right in tile.pipeline(rows, columns):"
HARMLESS |= {
    ("examples/tile_and_threads", *key): reason
    for key, reason in {
        (_SIGN_LOOP, "sync_threads", "delete copy 1 of 2"): (
            "The thread that made the barriers fetches, and the loop meets before it waits."
        ),
        (
            _SIGN_LOOP,
            "fence_proxy_async",
            "delete",
        ): "Only wgmma reads the stages that TMA refills.",
        ("signs = (acc > 0).to_layout(by_rows)", "sync_threads", "delete copy 1 of 2"): (
            "With these inputs, the last products read another stage than the scratch memory."
        ),
    }.items()
}
HARMLESS["convolution/im2col", _HOPPER_STEP, "wgmma_fence", "delete copy 2 of 2"] = (
    _SAME_ACCUMULATOR
)
HARMLESS |= {
    (f"sparse/{case}", source, family, change): (
        "A stage's positions are read before the release of the stage before, so that one's fence "
        "and warp barrier have already ordered them."
    )
    for case in ("hopper", "multicast")
    for family in ("fence_proxy_async", "sync_warp")
    for source, change in [
        ("pipeline.release()", "delete copy 2 of 3"),
        ("pipeline.release()", "delete copy 3 of 3"),
        ("pipeline.release() #2", "delete"),
    ]
}
_CLUSTER_TOTAL = "return cute.cluster_reduce(state, merge, width=tiling.threads)"
HARMLESS["normalization/cluster", _CLUSTER_TOTAL, "sync_warp", "delete"] = (
    "It protects the tables of an earlier call, and there is none."
)
_HELD_TILE = "self._values = tile.gather(self._x, place, fill=None if fill else 0).to_shared()"
HARMLESS["normalization/tile_cluster", _HELD_TILE, "sync_threads", "delete"] = (
    "Each thread reads just the vectors that it has fetched."
)
_CHUNK_STORE = "tile.scatter(self._out, place, values, mask=mask)"
HARMLESS["normalization/tile_cluster", _CHUNK_STORE, "sync_threads", "delete"] = (
    "The chunks that it stands between do not overlap."
)
_ATTENTION_LOOP = "for n, keys, values in tile.pipeline(*rows, stages=2, stop=stop):"
HARMLESS |= {
    ("attention/hopper", _STAGES, family, f"delete copy {copy} of 3"): (
        "The last ring's fence and barrier cover the rings before it."
    )
    for family in ("mbarrier_init_fence", "sync_threads")
    for copy in (1, 2)
} | {
    ("attention/hopper", _STAGES, "sync_threads", "delete copy 3 of 3"): (
        "The thread that made the values' barriers then fetches keys, which consumers await first."
    ),
    (
        "attention/hopper",
        "cute.gemm(self.pv, self.acc_o, a, b, self.acc_o)",
        *("wgmma_fence", "delete copy 1 of 2"),
    ): "Nothing has touched the sums or the weights since the fence of the scores' product.",
    ("attention/portable", _ATTENTION_LOOP, "cp_async_commit", "delete copy 3 of 3"): (
        "Its group is empty, as it stands for a tile of keys that the block does not have."
    ),
}


def _of_a_send(copy):
    """Return the mutants of one of the three places at which a deferred store sends a piece."""
    changes = [("tma_store_wait", "delete"), ("tma_store_wait", "pending +1")]
    keys = [(family, f"{change} copy {copy} of 3") for family, change in changes]
    keys += [("sync_warp", f"delete copy {2 * copy - 1} of 6")]  # after the wait for its slot
    keys += [("sync_warp", f"delete copy {2 * copy} of 6")]
    return keys + [
        (x, f"delete copy {copy} of 3") for x in ("fence_proxy_async", "tma_store_commit")
    ]


HARMLESS |= {
    ("examples/tile_gemm", "tile.store(c, acc, (m, n))", *key): (
        "Each block has one tile, whose pieces all leave at its end. See tile/deferred."
    )
    for key in (*_of_a_send(1), *_of_a_send(2))
} | {
    ("examples/tile_grouped_gemm", "tile.store(results, acc, (m, n))", *key): (
        "A warp has one piece, which leaves in the first step, after the last one has landed."
    )
    for key in (*_of_a_send(1)[:3], *_of_a_send(2))
}
_AGGREGATE_FLAG = 'cute.atomic(flags, tile, order="release").store(HAS_AGGREGATE)'
HARMLESS["examples/lookback_scan", _AGGREGATE_FLAG, "atomic st", "delete"] = (
    "Each tile then waits for the prefix of the one before, which is slow but right."
)
_NEXT_TICKET = 'cute.atomic(self.state, 1, order="release").add(1)'
HARMLESS["lock/ticket", _NEXT_TICKET, "atomic add", "load and store"] = (
    "Only the lock's holder writes the ticket being served."
)


def mutants_in(case):
    return [
        (launch, mutant) for launch in launches_of(case) for mutant in mutants_of(launch.kernel)
    ]


def outcome(launch, mutant, **options):
    kernel = mutant.build()
    try:
        if launch.repeats_with(kernel, **options):
            return "survives"
        launch.run_case_with(kernel, **options)
    except cute.SimulationError:
        return "reported"
    return "wrong result"


def assert_as_listed(case, pairs):
    """A listed survivor must also survive the other schedules, or its reason is false."""
    surprises = []
    for launch, mutant in pairs:
        is_listed = (case, *mutant.key) in HARMLESS
        for schedule in ("late", "eager", "random") if is_listed else ("late",):
            found = outcome(launch, mutant, schedule=schedule)
            if found != ("survives" if is_listed else "reported"):
                surprises.append(f"{found} when {schedule}: {mutant}")
    assert not surprises, (
        "Mend the simulator, or give the case inputs that reach the fault. Only if a survivor is "
        "right on a GPU too, list it in HARMLESS.\n" + "\n".join(surprises)
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", cases())
def test_every_mutant_is_reported_or_harmless(case):
    assert_as_listed(case, mutants_in(case))


@pytest.mark.parametrize("case", cases())
def test_a_sample_of_mutants(case):
    pairs = mutants_in(case)
    assert_as_listed(case, random.Random(case).sample(pairs, min(2, len(pairs))))


def test_survivors_are_few_and_none_is_stale():
    keys = [(case, *mutant.key) for case in cases() for _, mutant in mutants_in(case)]
    assert not HARMLESS.keys() - set(keys), "these entries name no mutant"
    assert sum(key in HARMLESS for key in keys) <= 0.05 * len(keys)


def test_every_ring_has_its_stages_shifted():
    for case in cases():
        for launch in launches_of(case):
            mutants = mutants_of(launch.kernel)
            instructions = {mutant.calls[0].instruction.family for mutant in mutants}
            of_rings = {"cp_async_commit", "mbarrier_arrive_expect", "block_collective"}
            if not any(isinstance(x, ir.For | ir.Loop) for x in ir.walk(launch.kernel.body)):
                of_rings = {"block_collective"}  # copies outside a loop have one stage
            if launch.kernel.shared and instructions & of_rings:
                assert "buffer stage" in {mutant.kind for mutant in mutants}, (
                    f"mutants.py finds no stages in the shared memory of {launch.kernel.name}"
                )


@pytest.mark.parametrize(
    "case", ["hopper/deferred", "ampere/staged_store", "collectives/block_scan"]
)
def test_shifting_every_use_of_the_rings_alike_breaks_nothing(case):
    """So a single shift is reported for its order, not for an address that the harness spoilt."""
    launch = launches_of(case)[-1]
    kernel = launch.kernel
    keys = [x.key for x in mutants_of(kernel) if "stage" in x.kind and x.detail.endswith("+1")]
    for key in keys:
        (kernel,) = (mutant.build() for mutant in mutants_of(kernel) if mutant.key == key)
    assert keys and launch.repeats_with(kernel)


@pytest.mark.parametrize(
    "case",
    ["lock/cas", "examples/lookback_scan", "split_k/serial_orders", "grid_barrier/sync_grid"],
)
def test_each_kind_of_waiting_has_its_mutants_and_they_are_valid_programs(case):
    mutants = [mutant for _, mutant in mutants_in(case)]
    kinds = {"order", "scope", "delete", "single pass", "count", "signal first"}
    assert kinds <= {mutant.kind for mutant in mutants}
    for mutant in mutants:
        kernel = mutant.build()
        ir.verify(kernel)
        assert ir.format_kernel(kernel) != ir.format_kernel(mutant.kernel), mutant


def test_a_fault_is_a_failure_unless_the_simulator_reports_it():
    pairs = mutants_in("ampere/staged_store")
    launch, mutant = next(x for x in pairs if x[1].key[1:] == ("cp_async_wait", "delete"))
    assert outcome(launch, mutant) == "reported"
    assert outcome(launch, mutant, checks=False) == "wrong result"
    with pytest.raises(AssertionError, match="survives when late"):
        assert_as_listed("unlisted", [(launch, mutant._replace(change=lambda call: {}))])


if __name__ == "__main__":
    reported, made = Counter(), Counter()
    for case in cases():
        for launch, mutant in mutants_in(case):
            rows = (("case", case), ("kind", mutant.kind), ("total", ""))
            made.update(rows)
            reported.update(rows if outcome(launch, mutant) == "reported" else ())
    for row in sorted(made):
        print(f"{' '.join(row):40} {reported[row]:4} of {made[row]:4} reported")
