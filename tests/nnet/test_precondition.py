"""Preconditioning all layers' gradients, against float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chain.nnet.buffers import Arena
from chain.nnet.executor import Executor
from chain.nnet.ops.precondition import Precondition
from chain.nnet.parameters import Group, LayerShape


def directions(rng, like, dim):
    """Orthogonal rows of length below one, padded as the layer's are."""
    result, rank = np.zeros(like.shape, np.float32), min(like.shape[1], dim)
    for layer in result:
        layer[:rank, :dim] = np.linalg.qr(rng.standard_normal((dim, rank)))[0].T * rng.uniform(
            0.5, 1, (rank, 1)
        )
    return result


def check(device, shapes):
    rng, groups, expected = np.random.default_rng(0), [], []
    for layers, rows, cols, *ranks in shapes:
        shape = LayerShape(True, rows, cols, False, *ranks, False)
        gradient = (
            rng.standard_normal((layers, rows, shape.stride)) * (np.arange(shape.stride) < cols)
        ).astype("f4")
        group = Group(device, shape, [""] * layers, device.zeros(gradient.size), device.array(gradient))
        inward, outward = (
            directions(rng, group.directions_in, cols),
            directions(rng, group.directions_out, rows),
        )
        group.directions_in, group.directions_out = device.array(inward), device.array(outward)
        rest = gradient - gradient.astype(float) @ inward.mT @ inward
        groups.append(group)
        expected.append(rest - outward[:, :, :rows].mT @ (outward[:, :, :rows] @ rest))
    Executor(device, Arena(device), tf32=device.has_bfloat16).bind([Precondition(groups)])()
    for group, wanted in zip(groups, expected, strict=True):
        # TF32 rounds each of four factors by up to 5e-4, and the elements' deviation is 1.
        assert np.abs(device.to_host(group.gradient) - wanted).max() < (3e-3 if device.has_bfloat16 else 1e-5)


RANKS = st.sampled_from([8, 24, 40])


@settings(max_examples=6)
@given(
    st.lists(st.tuples(st.integers(1, 2), st.integers(1, 90), st.integers(1, 90), RANKS, RANKS), max_size=2)
)
def test_small_layers(device, shapes):
    check(device, shapes)


@pytest.mark.parametrize("shape", [(1, 801, 70, 24, 96), (1, 70, 401, 88, 24)])
def test_long_vectors_and_more_directions_than_a_launch_takes(device, shape):
    check(device, [shape, (2, 9, 17, 8, 8)])
