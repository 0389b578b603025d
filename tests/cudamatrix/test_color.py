import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from cudamatrix import ColorOptions, color_matrix
from cudamatrix.errors import ShapeError

W = 65535
MATRIX = [[1.6, -0.4, -0.2, 0.001], [-0.3, 1.5, -0.2, 0], [0.1, -0.7, 1.6, -0.02]]


def reference(image, opts):
    """The steps as the module states them, in float64 on (3, pixels). Also returns max(v), of step 5."""
    c, clip = image.astype(float), np.reshape(opts.clip, (3, 1))
    if opts.difference:
        c[::2] = np.clip(2 * (c[::2] - 32768) + c[1], 0, W)
    c = (c / W) ** (2 if opts.square else 1)
    if opts.highlights == "blend":
        c = (1 - opts.blend) * c + opts.blend * np.minimum(c, clip)
    else:
        q = np.minimum(c / clip, opts.ceiling)
        c = clip * q * (c / clip).max(0) / np.maximum(q.max(0), 1e-300)
    v = W * np.array(opts.matrix) @ np.vstack([c, np.ones(c.shape[1])]) - 64
    m = v.max(0)
    t = v / np.where(m > 0, m, 1)
    v = np.where((m > 0) & (t < 0.05), m * 0.05 * (np.clip(t + 1, 0, 2) / 1.05) ** 21, v)
    y = 0.224282 * np.log10(155.975327 * np.maximum(v * opts.gain / W + 0.01, 0) + 1)
    return np.floor(np.clip(W * y + 0.5, 0, W)), m


@pytest.mark.parametrize(
    "difference, square, highlights",
    list(itertools.product([False, True], [False, True], ["blend", "rescale"])),
)
@settings(max_examples=6)
@given(
    data=st.data(),
    gain=st.sampled_from([1, 0.3, 8]),
    ceiling=st.sampled_from([1, W]),
    height=st.integers(1, 5),
)
def test_matches_float64(device, difference, square, highlights, data, gain, ceiling, height):
    interleaved, width = difference != square, 511 if highlights == "blend" and square else 512
    mode = {"difference": difference, "square": square, "highlights": highlights}
    opts = ColorOptions(matrix=MATRIX, gain=gain, clip=(0.9, 0.5, 0.7), blend=0.6, ceiling=ceiling, **mode)
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    image = (rng.integers(0, W + 1, (3, height, width)) >> rng.integers(0, 12, (height, width))).astype(
        np.uint16
    )
    image[:, 0, :8] = np.transpose(list(itertools.product([0, W], repeat=3)))
    source = device.array(image.transpose(1, 2, 0) if interleaved else image)
    out = device.to_host(color_matrix(source, opts, interleaved=interleaved))
    actual = (out.transpose(2, 0, 1) if interleaved else out).reshape(3, -1)
    expected, top = reference(image.reshape(3, -1), opts)
    smooth = np.abs(top) > 0.5  # step 5 jumps at 0
    assert_allclose(actual[:, smooth], expected[:, smooth], atol=2, rtol=0)  # float32 and a fast logarithm


def test_the_published_points_of_log3g10(device):
    image = device.zeros((3, 1, 1), np.uint16)
    for linear, encoded in (0, 0.091551), (0.18, 1 / 3), (184.32, 1), (1e6, 1), (-0.02, 0):
        opts = ColorOptions(matrix=[[0, 0, 0, linear + 64 / W]] * 3)
        assert_allclose(device.to_host(color_matrix(image, opts)), encoded * W, atol=1)


def test_in_place_strided_and_empty(device):
    host = np.random.default_rng(0).integers(0, W, (3, 6, 8), np.uint16)
    image, opts = device.array(host), ColorOptions(matrix=MATRIX)
    expected = device.to_host(color_matrix(image, opts))
    assert_array_equal(device.to_host(image), host)
    assert_array_equal(
        device.to_host(color_matrix(image[:, ::2, 4:][:, :2], opts)), expected[:, ::2, 4:][:, :2]
    )
    assert color_matrix(image[:, :0], opts).shape == (3, 0, 8)
    assert color_matrix(image, opts, out=image) is image
    assert_array_equal(device.to_host(image), expected)


def test_misfits_are_refused(device):
    for bad in (
        {"gain": np.nan},
        {"matrix": np.eye(3)},
        {"clip": (1, 1)},
        {"clip": (1, -1, 1)},
        {"highlights": "clip"},
    ):
        with pytest.raises(ShapeError, match=next(iter(bad))):
            ColorOptions(**bad)
    with pytest.raises(ShapeError, match="divides by clip"):
        ColorOptions(highlights="rescale", clip=(1, 0, 1))
    image = device.zeros((3, 2, 2), np.uint16)
    for data, options in (
        (device.zeros(image.shape), {}),
        (image, {"interleaved": True}),
        (image, {"out": image[:, :1]}),
    ):
        with pytest.raises(ShapeError, match="uint16"):
            color_matrix(data, ColorOptions(), **options)
