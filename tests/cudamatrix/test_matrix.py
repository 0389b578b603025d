import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from cudamatrix import CuMatrix
from cudamatrix.device import BFLOAT16
from cudamatrix.errors import ShapeError
from support.matrices import Embedded, normal


class Foreign:
    """Another library's tensor, which offers DLPack alone."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_views_share_memory(device):
    host = np.arange(30, dtype=np.float32).reshape(5, 6)
    matrix = CuMatrix(device.array(host))
    view = matrix.row_range(1, 3).col_range(2, 2)
    assert (view.num_rows, view.num_cols, view.stride, view.device) == (3, 2, 6, device)
    view.set_zero()
    host[1:4, 2:4] = 0
    assert_array_equal(device.to_host(matrix.array), host)


def test_exchange_copies_nothing(device):
    array = device.array(np.ones((3, 8), np.float32))
    matrix = CuMatrix(Foreign(array[:, 2:6]))
    device.xp.from_dlpack(matrix)[0] = 2
    device.xp.asarray(matrix)[1] = 3
    assert_array_equal(device.to_host(array)[:, 1:3], [[1, 2], [1, 3], [1, 1]])


def test_exchange_with_torch(device):
    torch = pytest.importorskip("torch")
    if device.is_gpu and not torch.cuda.is_available():
        pytest.skip("needs torch with a GPU")
    tensor = torch.ones(3, 8, device="cuda" if device.is_gpu else "cpu")
    matrix = CuMatrix(tensor).col_range(1, 2)
    matrix.set_zero()
    assert tensor.sum() == 18
    assert torch.from_dlpack(matrix).data_ptr() == tensor[:, 1:].data_ptr()


@pytest.mark.parametrize("source, destination", [(np.float32, BFLOAT16), (BFLOAT16, np.float32)])
@given(rows=st.integers(0, 40), cols=st.sampled_from([0, 1, 7, 8, 100, 1300]), margin=st.sampled_from([1, 4]))
def test_copy_converts_as_numpy_does(device, source, destination, rows, cols, margin):
    host = normal(0, (rows, cols), source)
    special = [np.nan, np.inf, -0.0, 1 + 2**-8, 1 + 3 * 2**-8][: host.size]  # the last two are ties
    host.flat[: len(special)] = special
    out = Embedded(device, np.ones(host.shape, destination), margin, margin)
    CuMatrix(out.view).copy_from(CuMatrix(device.array(host)))
    assert_array_equal(out.result().astype(float), host.astype(destination).astype(float))


def test_add_mat_mat(device):
    a, c = CuMatrix(device.array(np.float32([[1, 2]]))), CuMatrix(device.array(np.eye(2, dtype=np.float32)))
    c.add_mat_mat(2, a, a, 10, transpose_a=True)
    assert_array_equal(device.to_host(c.array), [[12, 4], [4, 18]])


def test_misuse_is_refused(device):
    matrix = CuMatrix.zeros(device, 3, 4)
    for misuse, message in [
        (lambda: CuMatrix([[1.0]]), "not list"),
        (lambda: CuMatrix(device.zeros(3)), "two axes"),
        (lambda: CuMatrix(matrix.array.T), "not contiguous"),
        (lambda: matrix.row_range(2, 2), "cannot take 2 rows"),
        (lambda: matrix.col_range(-1, 1), "cannot take 1 columns"),
        (lambda: matrix.copy_from(matrix.row_range(0, 1)), "cannot copy"),
    ]:
        with pytest.raises(ShapeError, match=message):
            misuse()
