"""A copy that cannot move whole vectors says why in words."""

import numpy as np
import pytest

import cute_py as cute


def test_rows_that_misalign_a_thread_are_named():
    @cute.kernel
    def stage(x):
        tile = cute.make_smem_tensor(cute.Layout((32, 8), (65, 1)), "f16")
        row = cute.thread_idx().x
        cute.copy(cute.atoms.vector_copy("f16"), cute.make_rmem_tensor(8, "f16"), tile[row, None])

    with pytest.raises(cute.TraceError, match="the stride between rows") as caught:
        cute.compile(stage, np.zeros(8, np.float16), grid=1, block=32)
    assert "?" not in caught.value.problem
