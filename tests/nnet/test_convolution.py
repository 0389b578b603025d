"""Convolution in its three directions, against the definition in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from chain.nnet.buffers import Buffer
from chain.nnet.compiler import compile_forward
from chain.nnet.config import nnet_from_config
from chain.nnet.device_nnet import DeviceNnet
from chain.nnet.ops import convolution_gpu
from chain.nnet.ops.convolution import Convolution, ConvolutionBackward, ConvolutionGradient
from cudamatrix.device import CPU
from cudamatrix.matrix import CuMatrix


def layer(filters_in, filters_out, height_in, height_out, stride, offsets):
    return nnet_from_config(f"""
        input-node name=input dim={filters_in * height_in}
        component name=conv type=TimeHeightConvolutionComponent num-filters-in={filters_in} \
            num-filters-out={filters_out} height-in={height_in} height-out={height_out} \
            height-subsample-out={stride} offsets={";".join(f"{t},{h}" for t, h in offsets)}
        component-node name=conv component=conv input=input
        output-node name=output input=conv""")


def square(times, heights):
    return [(time, height) for time in times for height in heights]


def definition(c, x, dy, row_step):
    """y, dx and the gradient."""
    x, dy = x.reshape(len(x), c.height_in, -1), dy.reshape(len(dy), c.height_out, -1)
    w = c.linear_params.astype(float).reshape(c.num_filters_out, len(c.offsets), -1)
    y, dx, dw = np.zeros_like(dy) + c.bias_params, np.zeros_like(x), np.zeros_like(w)
    for i, (dt, dh) in enumerate(c.offsets):
        first = c.time_offsets.index(dt) * row_step
        for h in range(c.height_out):
            if 0 <= (source := h * c.height_subsample_out + dh) < c.height_in:
                y[:, h] += x[first : first + len(y), source] @ w[:, i].T
                dx[first : first + len(y), source] += dy[:, h] @ w[:, i]
                dw[:, i] += dy[:, h].T @ x[first : first + len(y), source]
    gradient = np.column_stack([dw.reshape(len(dw), -1), dy.sum((0, 1))])
    return y.reshape(len(y), -1), dx.reshape(len(x), -1), gradient


def check(device, precision, nnet, rows, row_step):
    """Small whole numbers, so that all sums are exact and only the results' own rounding is left."""
    c, rng = nnet.components["conv"], np.random.default_rng(0)
    for array in c.parameters:
        array[...] = rng.integers(-3, 4, array.shape)
    network = DeviceNnet(nnet, device, precision, training=True)
    conv, executor = network.parameters.layers["conv"], network.executor()
    shapes = (rows + (len(c.time_offsets) - 1) * row_step, c.input_dim), (rows, c.output_dim)
    x, y, dx, dy = (Buffer(*shape, network.dtype).whole for shape in 2 * shapes)
    values = [rng.integers(-3, 4, shape).astype(float) for shape in shapes]
    for view, host in zip((x, dy), values, strict=True):
        executor.matrix(view).copy_from(CuMatrix(device.array(host.astype("f4"))))
    op = Convolution(y, x, conv, row_step)
    executor.bind([op, ConvolutionBackward(dx, dy, op), ConvolutionGradient(dy, op)])()

    *expected, gradient = definition(c, *values, row_step)
    for view, wanted in zip((y, dx), expected, strict=True):
        (actual := CuMatrix.zeros(device, view.rows, view.cols)).copy_from(executor.matrix(view))
        assert_allclose(device.to_host(actual.array), wanted, rtol=2**-8 * (precision == "bf16"))
    padding = conv.shape.stride - conv.shape.cols
    assert_array_equal(device.to_host(conv.gradient), np.pad(gradient, [(0, 0), (0, padding)]))


@given(
    filters=st.tuples(st.sampled_from([1, 3, 8]), st.sampled_from([2, 9])),
    height_out=st.integers(1, 6),
    stride=st.integers(1, 3),
    spare=st.integers(0, 2),
    offsets=st.sets(st.tuples(st.integers(-2, 1), st.integers(-2, 2)), max_size=12),
    rows=st.sampled_from([1, 7]),
    row_step=st.sampled_from([1, 7]),
)
def test_any_filter(device, filters, height_out, stride, spare, offsets, rows, row_step):
    height_in = (height_out - 1) * stride + 1 + spare
    check(device, "fp32", layer(*filters, height_in, height_out, stride, offsets | {(0, 0)}), rows, row_step)


THREE = square([-1, 0, 1], [-1, 0, 1])
ON_TENSOR_CORES = {
    "first": (1, 48, 40, 40, 1, THREE),
    "with-ivector": (6, 32, 10, 10, 1, THREE),
    "plain": (48, 48, 10, 10, 1, THREE),
    "halving": (64, 128, 10, 5, 2, THREE),
    "odd": (21, 13, 9, 3, 3, square([-3, 0], [0, 1])),
    "wide": (72, 24, 7, 3, 2, square([0], range(-2, 3))),
    "unpadded": (8, 16, 13, 11, 1, square([0, 1], range(3))),
}


@pytest.mark.parametrize("shape", ON_TENSOR_CORES.values(), ids=ON_TENSOR_CORES)
def test_tensor_cores(gpu, monkeypatch, shape):
    monkeypatch.setattr(Convolution, "windows", None)  # the general path would pass too
    check(gpu, "bf16", layer(*shape), 29, 5)


@settings(max_examples=3)
@given(rows=st.integers(1, 150), overlap=st.booleans())
def test_tensor_cores_with_little_shared_memory(gpu, monkeypatch, rows, overlap):
    monkeypatch.setattr(gpu, "shared_memory_per_block", 48 * 1024)
    check(gpu, "bf16", layer(32, 16, 8, 4, 2, THREE), rows, 3 if overlap else rows)


def test_a_filter_with_gaps_in_bfloat16(gpu):
    nnet = layer(8, 8, 5, 5, 1, [(-1, 0), (0, -1), (0, 1)])
    assert not convolution_gpu._filter(nnet.components["conv"], CuMatrix.zeros(gpu, 1, 1, "bfloat16"))
    check(gpu, "bf16", nnet, 9, 3)


def test_nothing_is_copied():
    network = DeviceNnet(layer(4, 4, 6, 6, 1, THREE), CPU, "fp32", training=False)
    assert [type(op) for op in compile_forward(network, {"output": np.arange(5)}, 3).ops] == [Convolution]
