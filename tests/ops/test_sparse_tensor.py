"""What a `SparseTensor` is made from, what it refuses, and what `spmm` refuses."""

import numpy as np
import pytest

import cute_py as cute
from cute_py.ops.sparse import csr
from tests.devices import on_each_device, run
from tests.ops.sparse_products import pruned, uneven

DENSE = np.array([[0, 1, 0], [0, 0, 0], [2, 0, 3]], np.float32)
VALUES, OFFSETS, COLUMNS = np.float32([1, 2, 3]), np.array([0, 1, 1, 3]), np.array([1, 0, 2])


def make(values, offsets, columns):
    return cute.SparseTensor(values, (offsets, columns), (3, 3))


@on_each_device
@pytest.mark.parametrize(
    ("offsets", "columns", "words"),
    [
        (OFFSETS, [1, 3, 2], "row 2 has the column 3"),
        (OFFSETS, [-1, 0, 2], "row 0 has the column -1"),
        (OFFSETS, [1, 0, 2**32], "row 2 has the column 4294967296"),
        ([0, 2, 1, 3], COLUMNS, "row 1 starts at 2 and ends at 1"),
        ([1, 1, 1, 3], COLUMNS, "row 0 starts at offset 1"),
        ([0, 1, 4, 4], COLUMNS, "row 1 ends at offset 4, but there are 3 values"),
        ([0, 1, 1, 2], COLUMNS, "row 2 ends at offset 2, but there are 3 values"),
        ([0, 1, 3], COLUMNS, "3 rows need 4 row offsets"),
        (OFFSETS, [1, 0], "3 values, but 2 columns"),
        (OFFSETS, [1.0, 0.0, 2.0], "`columns` is a vector of integers"),
    ],
)
def test_bad_indices_are_refused_with_their_row(device, offsets, columns, words):
    with pytest.raises(cute.LaunchError, match=words):
        run(device, make, VALUES, np.array(offsets), np.array(columns))


@on_each_device
def test_the_first_row_that_is_not_2_4_is_named(device):
    x = pruned(70, 87, "f16")
    x[69, :4], x[66, 84:] = 1, [1, np.nan, 1e-7]
    with pytest.raises(cute.LaunchError, match=r"not 2:4: row 66 .* columns 84 to 86"):
        run(device, cute.SparseTensor.from_dense, x, "2:4")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: make(VALUES.astype(int), OFFSETS, COLUMNS), "`values` is int64"),
        (lambda: make(DENSE, OFFSETS, COLUMNS), "`values` is a vector"),
        (lambda: make(None, OFFSETS, COLUMNS), "cannot read `values`"),
        (lambda: make(VALUES, [0, [1]], COLUMNS), "cannot read `row_offsets`"),
        (lambda: cute.SparseTensor(VALUES, COLUMNS, (3, 3)), "the pair"),
        (lambda: cute.SparseTensor(VALUES, (OFFSETS, COLUMNS), (3, -3)), "shape is"),
        (lambda: cute.SparseTensor(VALUES, (OFFSETS, COLUMNS), (3, 3), "2:4"), "from_dense"),
        (lambda: cute.SparseTensor.from_dense(DENSE, "COO"), "not 'COO'"),
        (lambda: cute.SparseTensor.from_dense(DENSE, "2:4"), "`x` is float32"),
        (lambda: cute.SparseTensor.from_dense(VALUES), "`x` is a matrix"),
        (lambda: cute.SparseTensor.from_csr(DENSE), "not ndarray"),
        (lambda: cute.spmm(DENSE, DENSE), "takes a SparseTensor"),
        (lambda: cute.spmm(make(VALUES, OFFSETS, COLUMNS), DENSE[:2]), r"`b` is \(2, 3\)"),
        (lambda: cute.spmm(make(VALUES, OFFSETS, COLUMNS), DENSE[None]), r"`b` is \(1, 3, 3\)"),
        (lambda: cute.spmm(make(VALUES, OFFSETS, COLUMNS), np.eye(3)), "`b` is float64"),
        (lambda: cute.spmm(make(VALUES, OFFSETS, COLUMNS), DENSE, DENSE), "`out` overlaps `b`"),
        (lambda: cute.spmm(make(VALUES, OFFSETS, COLUMNS), DENSE, VALUES), "`out` has"),
    ],
)
def test_wrong_arguments_are_refused(call, words):
    with pytest.raises(cute.LaunchError, match=words):
        call()


@on_each_device
def test_later_changes_to_the_given_arrays_are_not_seen(device):
    def multiply(values, offsets, columns, x, b):
        matrices = make(values, offsets, columns), cute.SparseTensor.from_dense(x, "2:4")
        for array in (values, offsets, columns, x, *(a.to_dense() for a in matrices)):
            array[...] = 10_000
        return sum(cute.spmm(a, b) + a.to_dense() for a in matrices)

    arrays = VALUES.astype("f2"), OFFSETS.copy(), COLUMNS.copy(), DENSE.astype("f2")
    assert (run(device, multiply, *arrays, np.eye(3, dtype="f2")) == 4 * DENSE).all()


@on_each_device
@pytest.mark.filterwarnings("ignore:Sparse")
def test_from_torch(device):
    torch = pytest.importorskip("torch")
    dense = torch.from_numpy(DENSE).to(device, torch.bfloat16)
    a = cute.SparseTensor.from_csr(dense.to_sparse_csr().requires_grad_())
    assert (a.shape, a.format, a.dtype, a.device.kind) == ((3, 3), "CSR", cute.bfloat16, device)
    assert torch.equal(a.to_dense(), dense) and torch.equal(cute.spmm(a, dense), dense @ dense)
    with pytest.raises(cute.LaunchError, match=r"not torch\.sparse_coo"):
        cute.SparseTensor.from_csr(dense.to_sparse())


def test_from_scipy():
    sparse = pytest.importorskip("scipy.sparse")
    for kind in (sparse.csr_array, sparse.csr_matrix):
        assert (cute.SparseTensor.from_csr(kind(DENSE)).to_dense() == DENSE).all()
    with pytest.raises(cute.LaunchError, match="not csc_array"):
        cute.SparseTensor.from_csr(sparse.csc_array(DENSE))


@pytest.mark.parametrize("longest", [1000, 1_000_000])
def test_no_thread_has_much_more_than_the_root_of_a_long_row(longest):
    offsets, columns = uneven([5, longest, 0, 300], 10)
    _, _, table, splits = csr.cut(np.ones(len(columns)), offsets, columns, (len(offsets) - 1, 10))
    bound = max(csr.LONGEST, (longest / csr.PACK) ** 0.5 + 2)
    assert max((x[:, 1] - x[:, 0]).max() for x in (table, splits)) <= bound


def test_the_operator_multiplies():
    dense = np.float32([[0, 2, 0], [3, 0, 4]])
    assert (cute.SparseTensor.from_dense(dense) @ dense.T).tolist() == [[4, 0], [0, 25]]
