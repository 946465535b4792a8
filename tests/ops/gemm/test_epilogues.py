"""Epilogues with inputs, several results, pairs of columns and reductions, in every kernel."""

import itertools

import pytest

from tests.ops.gemm.epilogues import CASES, check_epilogue
from tests.ops.gemm.kernels import KERNELS
from tests.ops.gemm.products import check, pair


def sweep(*lists, quick):
    """Return all combinations on both devices. One in `quick` is among the quick tests."""
    return [
        pytest.param(device, *values, marks=marks)
        for index, values in enumerate(itertools.product(*lists))
        for device, marks in (
            ("cpu", [pytest.mark.slow] if index % quick else []),
            ("cuda", [pytest.mark.gpu]),
        )
    ]


@pytest.mark.parametrize(("device", "kernel"), sweep(KERNELS, quick=1))
def test_the_plain_product(device, kernel):
    check(device, KERNELS[kernel], *pair(150, 208, 200, "bf16"))


@pytest.mark.parametrize(("device", "kernel", "case"), sweep(KERNELS, CASES, quick=5))
def test_each_form_in_each_kernel(device, kernel, case):
    check_epilogue(device, KERNELS[kernel], CASES[case], *pair(150, 208, 200, "bf16"))
