"""Operators on DTensors on two CPU ranks, each of which is this file run as a program."""

import datetime
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")


def check_products(mesh):
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

    from cute_py.torch import linear, matmul

    whole, theirs = Replicate(), {matmul: torch.matmul, linear: torch.nn.functional.linear}
    matrices, layer = [(16, 16), (16, 16)], [(16, 16), (16, 16), (16,)]
    for function, shapes, placements, placed in [
        (matmul, matrices, [Shard(0), whole], Shard(0)),
        (matmul, matrices, [whole, Shard(1)], Shard(1)),
        (matmul, matrices, [Shard(1), Shard(0)], Partial()),
        (matmul, [(2, 8, 8), (1, 8, 8)], [Shard(0), whole], Shard(0)),
        (linear, layer, [whole, Shard(0), Shard(0)], Shard(1)),
        (linear, layer, [Shard(1), Shard(1), whole], Partial()),
        (linear, matrices, [Shard(0), whole], Shard(0)),
    ]:
        operands = [torch.randint(-2, 3, shape).half() for shape in shapes]
        parts = [
            distribute_tensor(x, mesh, [placement]).requires_grad_()
            for x, placement in zip(operands, placements, strict=True)
        ]
        exact = [x.double().requires_grad_() for x in operands]
        found, expected = function(*parts), theirs[function](*exact)
        assert found.placements == (placed,), (placements, found.placements)
        weights = torch.randint(-2, 3, expected.shape)
        found.full_tensor().backward(weights.half())
        expected.backward(weights.double())
        pairs = zip(
            [found, *[x.grad for x in parts]], [expected, *[x.grad for x in exact]], strict=True
        )
        for ours, truth in pairs:
            assert torch.equal(ours.full_tensor().double(), truth), (function, placements)


def check_rows(mesh):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.nn import functional

    import cute_py as cute
    from cute_py.torch import layer_norm, rms_norm, softmax

    def spread(x, placement):
        if placement.is_partial():
            return DTensor.from_local(x / 2, mesh, [placement])
        return distribute_tensor(x, mesh, [placement])

    cases = [
        (softmax, lambda x: x.softmax(-1), 0, 2),
        (lambda x: cute.ops.softmax(x, 1), lambda x: x.softmax(1), 0, 1),
        (layer_norm, lambda x, *rest: functional.layer_norm(x, (8,), *rest), 0, 2),
        (layer_norm, lambda x, *rest: functional.layer_norm(x, (8,), *rest), 2, 2),
        (rms_norm, lambda x, weight: functional.rms_norm(x, (8,), weight, 1e-6), 1, 2),
        # These differ from earlier calls only in arguments that are no tensors.
        (lambda x, w: rms_norm(x, w, 2.0), lambda x, w: functional.rms_norm(x, (8,), w, 2.0), 1, 2),
        (layer_norm, lambda x, weight: functional.layer_norm(x, (8,), weight), 1, 2),
        (
            lambda x, bias: layer_norm(x, None, bias),
            lambda x, bias: functional.layer_norm(x, (8,), None, bias),
            1,
            2,
        ),
    ]
    # One rank gets no row of the first mode, and the second is split unevenly.
    placements = [Replicate(), Shard(0), Shard(1), Shard(2), Partial()]
    for (ours, theirs, weights, dim), placement in itertools.product(cases, placements):
        operands = [torch.randn(1, 5, 8), *torch.randn(weights, 8)]
        splits = [placement, Shard(0), Replicate()]
        parts = [spread(*pair).requires_grad_() for pair in zip(operands, splits, strict=False)]
        exact = [x.double().requires_grad_() for x in operands]
        found, expected = ours(*parts), theirs(*exact)
        if placement in (Shard(1), Shard(2)) and placement != Shard(dim):
            assert found.placements == (placement,)
        gradient = torch.randn(expected.shape)
        found.full_tensor().backward(gradient)
        expected.backward(gradient.double())
        pairs = zip(
            [found, *[x.grad for x in parts]], [expected, *[x.grad for x in exact]], strict=True
        )
        for value, truth in pairs:
            torch.testing.assert_close(value.full_tensor().double(), truth, rtol=1e-4, atol=1e-4)


def main(rank, meeting_file):
    from torch import distributed

    torch.manual_seed(0)
    store, patience = distributed.FileStore(meeting_file, 2), datetime.timedelta(seconds=100)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=patience)
    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    check_products(mesh)
    check_rows(mesh)
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_sharded_results_and_gradients_on_two_ranks(tmp_path):
    root = str(Path(__file__).parents[2])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": root}
    commands = [[sys.executable, __file__, rank, str(tmp_path / "store")] for rank in "01"]
    ranks = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [rank.wait(timeout=200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
