"""The epilogue of the Hopper GEMM: what goes through TMA, and each consumer's steps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import cute_py as cute
from cute_py import pipeline
from cute_py.hardware import SHARED_BASE_ALIGNMENT, WARPGROUP_SIZE, WGMMA_M
from cute_py.ops.gemm.results import Epilogue
from cute_py.pipeline import Fetcher, Fragment, FragmentLayout

Place = tuple[cute.Int, ...]

MOST_UNDIVIDED = (64, 64, 32, 32)
"""With one to four consumers. A thread with more sums takes them through an epilogue function in
subtiles of that many columns, which have half that many sums."""
_MOST_LIGHT_ARRAYS = 3  # Results and terms. With more, subtiles are half as wide.
_WIDER_IF_LIGHT = 2  # with no more, and one result
_MOST_EARLY_VALUES = 16  # of broadcast terms, that a thread holds during the mainloop


@dataclass(frozen=True, eq=False)
class Stores:
    """The parts that an epilogue needs. Results without a `TmaStore` are stored directly."""

    part: FragmentLayout
    """Of a consumer's accumulator."""
    sums: FragmentLayout
    """Of what the epilogue takes at a time."""
    most_loaded: int
    """Values of broadcast terms that are loaded at once. Each subtile waits for the others."""
    reusable: int
    """The bytes of the stages that the stores may lie in: none unless a block has just one tile."""
    tma: tuple[tuple[int, pipeline.TmaStore], ...] = ()
    """With the position of their results."""
    loader: pipeline.EpilogueLoader | None = None
    fetched: tuple[int, ...] = ()
    """The positions of the terms that `loader` fetches."""

    @classmethod
    def of(
        cls,
        epilogue: Epilogue,
        mma: cute.TiledMMA,
        tiling: pipeline.Tiling,
        steps: cute.Int,
        double_buffered: bool,
        spare: int,
        reusable: int,
    ) -> Stores:
        """Use TMA for the results, and then for the large terms, as far as `spare` bytes go."""
        fusion = epilogue.fusion
        part = sums = FragmentLayout.of_accumulator(mma, tiling.part)
        is_single = len(epilogue.results) == 1
        is_heavy = len(epilogue.results) + len(fusion.tensors) > _MOST_LIGHT_ARRAYS
        is_light = is_single and not is_heavy
        most = MOST_UNDIVIDED[tiling.consumers - 1] // (2 if is_heavy else 1)
        if fusion.epilogue and cute.size(part.shape) > most:
            columns = math.gcd(part.tile[1], most * _WIDER_IF_LIGHT if is_light else most)
            sums = next(part.subtiles((WGMMA_M, columns))).layout
        stores = cls(part, sums, most if is_light else 0, reusable)
        for index, result in epilogue.matrices.items():
            layout = fusion.layout_of(part, result.form.is_halved)
            if pipeline.TmaStore.can_write(result.tensor, tiling, layout):
                terms = fusion.tensors.values()
                store = pipeline.TmaStore.of(
                    result.tensor,
                    mma,
                    tiling,
                    steps if is_single else 0,
                    double_buffered=double_buffered and is_single and not fusion.large_tensors,
                    in_place=any(cute.shares_memory(result.tensor, x) for x in terms),
                    layout=layout,
                    room=reusable // len(epilogue.matrices),
                )
                larger = replace(stores, tma=(*stores.tma, (index, store)))
                stores = larger if not stores.tma or larger.shared_bytes <= spare else stores
        for index in fusion.large_tensors:
            positions = (*stores.fetched, index)
            tensors = [fusion.tensors[i] for i in positions]
            layouts = [fusion.layout_of(part, fusion.is_halved(i)) for i in positions]
            if pipeline.EpilogueLoader.can_read(tensors[-1], layouts[-1]):
                loader = pipeline.EpilogueLoader.of(tensors, layouts, tiling)
                larger = replace(stores, loader=loader, fetched=positions)
                stores = larger if larger.shared_bytes <= spare else stores
        return stores

    @property
    def offsets(self) -> list[int]:
        """Where the buffers of each `TmaStore` start in one piece of memory, and its size."""
        sizes = (cute.round_up(x.shared_bytes, SHARED_BASE_ALIGNMENT) for _, x in self.tma)
        return list(itertools.accumulate(sizes, initial=0))

    @property
    def reused_bytes(self) -> int:
        """What they need of the ring's memory."""
        return self.offsets[-1] if self.reusable else 0

    @property
    def shared_bytes(self) -> int:
        """What they need beside the stages."""
        fetched = self.loader.shared_bytes if self.loader else 0
        return fetched + max(self.offsets[-1] - self.reusable, 0)


class ConsumerEpilogue:
    """One consumer's epilogues, tile after tile."""

    def __init__(
        self,
        epilogue: Epilogue,
        stores: Stores,
        ring: pipeline.Ring,
        fetcher: Fetcher | None,
        consumer: cute.Int,
    ) -> None:
        self._epilogue = epilogue
        self._stores = stores
        self._fetcher = fetcher
        self._ring = ring
        self._writers = {
            index: store.start(consumer, ring.memory[offset:] if stores.reusable else None)
            for (index, store), offset in zip(stores.tma, stores.offsets, strict=False)
        }
        self._thread = cute.thread_idx().x % WARPGROUP_SIZE
        self.chores = [chore for writer in self._writers.values() for chore in writer.chores]

    def load_early(self, place: Place) -> dict[int, cute.Tensor]:
        """Load the terms of which a thread needs few, so that the mainloop hides their latency."""
        fragment = Fragment(self._stores.part, self._thread, place)
        is_inside = fragment.starts_inside(self._epilogue.shape)
        return self._load_broadcast(fragment, _MOST_EARLY_VALUES, {}, is_inside)

    def _load_broadcast(
        self, whole: Fragment, room: int, loaded: Mapping[int, cute.Tensor], pred: cute.Bool
    ) -> dict[int, cute.Tensor]:
        """Return `loaded`, with as many more broadcast terms as have `room` values together."""
        fusion = self._epilogue.fusion
        loaded = dict(loaded)
        for index in fusion.broadcast_tensors:
            view = fusion.view(index, whole)
            if index not in loaded and cute.size(view) <= room:
                loaded[index] = view.load(pred=pred)
                room -= cute.size(view)
        return loaded

    @cute.jit
    def write(
        self, acc: cute.Tensor, place: Place, warpgroup: Place, early: Mapping[int, cute.Tensor]
    ) -> None:
        """Finish a warpgroup tile, after the fetcher's `wait`."""
        epilogue = self._epilogue
        stores = self._stores
        if stores.reused_bytes:
            self._ring.drain()
        whole = Fragment(stores.part, self._thread, place)
        if not whole.starts_inside(epilogue.shape):
            return
        with cute.region("epilogue"):
            loaded = self._load_broadcast(whole, stores.most_loaded, early, True)
            held = {
                index: cute.make_rmem_tensor(store.layout.shape, store.dtype)
                for index, store in stores.tma
            }
            for number in range(cute.size(stores.part.tile) // cute.size(stores.sums.tile)):
                self._subtile(stores.part.shaped(acc), place, warpgroup, number, loaded, held)
            for index, writer in self._writers.items():
                writer.write_unchecked(held[index], place)

    @cute.jit
    def _subtile(
        self,
        acc: cute.Tensor,
        place: Place,
        warpgroup: Place,
        number: int,
        loaded: Mapping[int, cute.Tensor],
        held: Mapping[int, cute.Tensor],
    ) -> None:
        """Put one subtile's results in `held`, or store them directly.

        Its branch also keeps the assembler from starting on all subtiles at once, and spilling.
        """
        fusion = self._epilogue.fusion
        stores = self._stores
        counts = cute.ceil_div(stores.part.tile, stores.sums.tile)
        row, column = cute.idx2crd(number, counts)
        own = place[0] * counts[0] + row, place[1] * counts[1] + column, *place[2:]
        fragment = Fragment(stores.sums, self._thread, own)

        def share(values: cute.Tensor, is_halved: bool) -> cute.Tensor:
            whole, part = (fusion.layout_of(x, is_halved) for x in (stores.part, stores.sums))
            return list(whole.subtiles(part.tile))[number].of(values)

        results = self._epilogue.results
        targets = {i: share(x, results[i].form.is_halved) for i, x in held.items()}
        if number == 0 or fragment.starts_inside(self._epilogue.shape):
            terms = {i: share(x, fusion.is_halved(i)) for i, x in loaded.items()}
            for position, index in enumerate(stores.fetched):
                assert self._fetcher is not None
                layout = fusion.layout_of(stores.sums, fusion.is_halved(index))
                terms[index] = self._fetcher.read(position, warpgroup, layout, (row, column))
            sums = list(stores.part.subtiles(stores.sums.tile))[number].of(acc)
            writers = {i: x.store for i, x in targets.items()}
            self._epilogue.store(sums, fragment, terms, writers)
        else:
            for target in targets.values():
                target.fill(0)

    def finish(self) -> None:
        """Store what is deferred, and wait for the stores."""
        for writer in self._writers.values():
            writer.finish()
