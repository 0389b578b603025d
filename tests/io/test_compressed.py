import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from chain.errors import ChainError
from chain.io.compressed import CompressedMatrix, decompress
from chain.io.holders import GENERAL_MATRIX, MATRIX
from chain.io.table import TableWriter, read_table


def random_matrix(seed, rows, cols):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(rows, cols)) * 10 ** rng.uniform(-2, 2) + rng.normal()).astype(np.float32)


def write(path, matrices):
    with TableWriter(f"ark:{path}", MATRIX) as writer:
        for number, matrix in enumerate(matrices):
            writer.write(f"m{number}", matrix)
    return path.read_bytes()


@given(
    st.integers(0, 99),
    st.integers(1, 30),
    st.integers(1, 9),
    st.sampled_from([(2, 63), (3, 65535), (5, 255)]),
)
def test_the_loss_is_within_a_step(seed, rows, cols, method_and_steps):
    method, steps = method_and_steps
    matrix = random_matrix(seed, rows, cols)
    error = np.abs(CompressedMatrix.compress(matrix, method).to_array() - matrix).max()
    assert error <= np.ptp(matrix) / steps + 2e-7 * np.abs(matrix).max()


@given(st.integers(1, 9), st.sampled_from([1, 40, 161, 300]), st.sampled_from([2, 3, 5]))
def test_many_at_once_equal_each_alone(count, cols, method):
    matrices = [CompressedMatrix.compress(random_matrix(seed, 11, cols), method) for seed in range(count)]
    assert_array_equal(decompress(matrices), [matrix.to_array() for matrix in matrices])


@pytest.mark.parametrize("method", [2, 3, 5])
def test_selected_rows_keep_their_values(method):
    matrix, rows = CompressedMatrix.compress(random_matrix(0, 12, 3), method), np.arange(-3, 14).clip(0, 11)
    assert_array_equal(matrix.select_rows(rows).to_array(), matrix.to_array()[rows])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_value_is_not_hidden(value):
    with pytest.raises(ChainError, match="NaN or infinity"):
        CompressedMatrix.compress(np.array([[1, value]]))


@pytest.mark.parametrize("method", range(1, 8))
def test_both_directions_equal_kaldis_bit_for_bit(kaldi, tmp_path, method):
    matrices = [random_matrix(rows, rows, 7) for rows in (*range(1, 12), 500)]
    matrices += [
        np.full((9, 2), 3.3, np.float32),
        random_matrix(0, 40, 3).round(),
        1e4 + random_matrix(1, 20, 5) / 1e3,
    ]
    write(tmp_path / "plain", matrices)
    kaldi(
        f"copy-feats --compress=true --compression-method={method} ark:plain ark:packed && "
        "copy-feats ark:packed ark:unpacked",
        cwd=tmp_path,
    )
    packed = write(tmp_path / "ours", [CompressedMatrix.compress(matrix, method) for matrix in matrices])
    assert packed == (tmp_path / "packed").read_bytes()
    unpacked = [matrix.to_array() for _, matrix in read_table(f"ark:{tmp_path}/packed", GENERAL_MATRIX)]
    assert write(tmp_path / "ours", unpacked) == (tmp_path / "unpacked").read_bytes()
