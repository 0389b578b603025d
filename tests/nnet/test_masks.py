import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from chain.nnet.buffers import FLOAT32, Arena, Buffer
from chain.nnet.executor import Executor
from chain.nnet.ops.masks import Drawing, DrawMasks, Kind, Recipe
from cudamatrix.device import CPU


def draw(device, recipe, p, frames, sequences, dim, seed=1, identity=0):
    executor, values = (
        Executor(device, Arena(device), tf32=False),
        Buffer(frames * sequences, dim, FLOAT32).whole,
    )
    drawing = Drawing(values, recipe, identity, device.array([float(p)]))
    executor.bind([DrawMasks([drawing], sequences, device.array([float(seed)]))])()
    return device.to_host(executor.array(values)).reshape(frames, sequences, dim)


@given(
    kind=st.sampled_from(Kind),
    p=st.sampled_from([0.1, 0.5]),
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 9), st.integers(4, 41)),
    longest=st.integers(1, 4),
    other=st.integers(1, 4),
    seed=st.integers(0, 2**32 - 1),
)
def test_a_gpu_draws_the_masks_of_the_cpu(gpu, kind, p, sizes, longest, other, seed):
    arguments = Recipe(kind, longest, other), p, *sizes, seed, 3
    assert_allclose(draw(gpu, *arguments), draw(CPU, *arguments), rtol=0, atol=2e-7)


@pytest.mark.parametrize(
    ("kind", "low", "high", "mean"),
    [
        (Kind.CONTINUOUS, 0.6, 1.4, 1),
        (Kind.RESCALED, 0, 1.25, 1),
        (Kind.ELEMENTS, 0, 1, 0.8),
        (Kind.FRAMES, 0, 1, 0.8),
    ],
)
def test_dropout_distributions(kind, low, high, mean):
    mask = draw(CPU, Recipe(kind), 0.2, 200, 100, 8)
    assert_allclose([mask.min(), mask.max(), mask.mean()], [low, high, mean], atol=0.01)
    assert (mask == mask[:, :, :1]).all() == (kind == Kind.FRAMES)


@pytest.mark.parametrize("regions", [1, 3])
def test_bands(regions):
    mask = draw(CPU, Recipe(Kind.BANDS, 20, regions), 0.5, 1, 4000, 40)[0]
    assert set((mask == 0).sum(axis=1)) == set(range(21))
    assert ((mask < np.roll(mask, 1, axis=1)).sum(axis=1)).max() == regions
    assert_allclose(mask.mean(axis=0), 0.75, atol=0.03)


def test_runs():
    mask = draw(CPU, Recipe(Kind.RUNS, 10, 40), 0.2, 2000, 50, 1)[:, :, 0]
    assert (mask == 0).mean() == pytest.approx(5.5 / (5.5 + 20.5), abs=0.01)
    assert np.lib.stride_tricks.sliding_window_view(mask, 11, axis=0).any(axis=2).all()


def test_seeds_and_components_draw_unrelated_masks():
    recipe = Recipe(Kind.CONTINUOUS)
    masks = [draw(CPU, recipe, 0.3, 1, 200, 50, *key).ravel() for key in [(1, 0), (2, 0), (1, 1)]]
    assert_allclose(np.corrcoef(masks), np.eye(3), atol=0.04)
