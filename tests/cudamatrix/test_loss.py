import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from cudamatrix import softmax_cross_entropy
from cudamatrix.errors import ShapeError
from support.matrices import Embedded, normal


def reference(logits, labels):
    """Each row's loss, the gradient and the number of correct rows, in float64."""
    logits, labels = logits.astype(float), labels.astype(float)
    log_p = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    correct = sum(0 < label[x.argmax()] == label.max() for x, label in zip(logits, labels, strict=True))
    return -(labels * log_p).sum(1), np.exp(log_p) * labels.sum(1, keepdims=True) - labels, correct


def soft_labels(shape):
    labels = np.maximum(normal(1, shape) - 1, 0) / shape[1] * 10
    labels[::3] = 0
    return labels


def on_host(device, *arrays):
    return [device.to_host(x) for x in softmax_cross_entropy(*map(device.array, arrays))]


def test_the_reference_gradient_is_that_of_its_loss():
    logits, labels, step = normal(0, (4, 9), float), soft_labels((4, 9)), 1e-6 * normal(2, (4, 9), float)
    change = reference(logits + step, labels)[0] - reference(logits - step, labels)[0]
    assert_allclose(change / 2, (reference(logits, labels)[1] * step).sum(1), atol=1e-13)


# A warp a row, a block a row, and rows too long for registers; with and without vectors.
@pytest.mark.parametrize("cols, margin", [(1, 0), (100, 4), (37, 1), (1203, 0), (6000, 0), (20004, 4)])
@given(rows=st.integers(0, 6), spread=st.sampled_from([0, 3, 1000]), seed=st.integers(0, 9))
def test_soft_labels(device, cols, margin, rows, spread, seed):
    logits, labels = normal(seed, (rows, cols)) * spread, soft_labels((rows, cols))
    logits[1::2] += 4 * spread * (labels[1::2] == labels[1::2].max(1, keepdims=True))
    loss, grad, correct = softmax_cross_entropy(*(Embedded(device, x, margin).view for x in (logits, labels)))
    expected = reference(logits, labels)
    assert_allclose(float(loss), expected[0].sum(), rtol=2e-6, atol=1e-6)  # float32 sums
    assert_allclose(device.to_host(grad), expected[1], rtol=2e-6, atol=1e-6)
    assert int(correct) == expected[2]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_labels(device, dtype):
    logits, classes = normal(0, (1100, 12)), np.arange(1100, dtype=dtype) % 13 - 1
    expected = reference(logits, classes[:, None] == np.arange(12))
    loss, grad, correct = softmax_cross_entropy(
        device.array(logits.T).T, device.array(classes.repeat(2))[::2]
    )
    assert_allclose(float(loss), expected[0].sum(), rtol=1e-6)
    assert_allclose(device.to_host(grad), expected[1], atol=1e-6)
    assert int(correct) == expected[2] > 0
    alone = softmax_cross_entropy(device.array(logits), device.array(classes), compute_grad=False)
    assert (float(alone[0]), alone[1], int(alone[2])) == (pytest.approx(float(loss), 1e-6), None, expected[2])
    classes[5] = 12
    loss, grad, _ = on_host(device, logits, classes)
    assert np.isnan(loss)
    assert_array_equal(np.flatnonzero(np.isnan(grad).all(1)), [5])


@pytest.mark.parametrize(
    "logits, labels, loss, grad, correct",
    [
        ([3e38, 3e38, -3e38], [1, 0, 0], np.log(2), [-0.5, 0.5, 0], 1),
        ([-200, -200, -200], [0, 1, 0], np.log(3), [1 / 3, -2 / 3, 1 / 3], 0),
        ([0, -np.inf, -500], [1, 0, 0], 0, [0, 0, 0], 1),
        ([0, -np.inf, -500], [0, 0, 1], 500, [1, 0, -1], 0),
        ([0, -np.inf, -500], [0, 1, 0], np.inf, [1, -1, 0], 0),
        ([0, np.inf, 1], [0, 1, 0], 0, [0, 0, 0], 1),
        ([1, np.nan, 0], [1, 0, 0], np.nan, [np.nan] * 3, 0),
        ([np.nan, np.inf, 0], [0, 0, 0], 0, [0, 0, 0], 0),
        ([-np.inf] * 3, [0, 0, 0], 0, [0, 0, 0], 0),
        ([], [], 0, [], 0),
    ],
)
def test_extreme_rows(device, logits, labels, loss, grad, correct):
    actual = on_host(device, np.float32([logits]), np.float32([labels]))
    for value, expected in zip(actual, (loss, [grad], correct), strict=True):
        assert_allclose(value, expected, atol=1e-6)


def test_misfits_are_refused(device):
    logits = device.zeros((3, 4))
    for labels in (
        device.zeros((3, 5)),
        device.zeros(3),
        device.zeros(4, np.int32),
        device.zeros((3, 4), float),
    ):
        with pytest.raises(ShapeError, match="labels must be"):
            softmax_cross_entropy(logits, labels)
    with pytest.raises(ShapeError, match="logits must be"):
        softmax_cross_entropy(device.zeros((3, 4), float), logits)
