import numpy as np
import pytest
from numpy.testing import assert_allclose

from chain.data.data_dir import Utterance
from chain.data.features import NetworkInput
from chain.decode.outputs import OutputComputer
from chain.errors import DataError
from chain.io.holders import MATRIX, VECTOR
from chain.io.table import read_table
from chain.nnet.forward import Forward
from chain.nnet.model import read_nnet
from cudamatrix.device import CPU

TOLERANCE = 1e-4  # float32 sums in another order


def outputs(nnet, inputs, frames_per_chunk=150):
    computed = OutputComputer(nnet, CPU, 3, frames_per_chunk).compute(inputs)
    return {item.utterance.key: scores for item, scores in computed}


def assert_matches(golden, model, name, ivectors, frames_per_chunk):
    expected = dict(read_table(f"ark:{model.parent / name}", MATRIX))
    features = dict(read_table(f"ark:{golden}/feats/feats_cmvn.ark", MATRIX))
    inputs = [NetworkInput(Utterance(key, key), features[key], ivectors.get(key)) for key in expected]
    for key, scores in outputs(read_nnet(model), inputs, frames_per_chunk).items():
        assert_allclose(scores, expected.pop(key), atol=TOLERANCE)
    assert not expected


@pytest.mark.parametrize("system, frames_per_chunk", [("lattice", 150), ("e2e", 20)])
def test_matches_nnet3_compute(golden, system, frames_per_chunk):
    assert_matches(golden, golden / system / "final.mdl", "output.ark", {}, frames_per_chunk)


@pytest.mark.parametrize("system", ["tdnnf_ivector", "cnn_tdnnf"])
def test_matches_nnet3_compute_with_ivectors(golden, system):
    model = golden / "arch" / system / "model.mdl"
    whole = {key: row[None] for key, row in read_table(f"ark:{golden}/arch/ivectors.ark", VECTOR)}
    assert_matches(golden, model, "output.ark", whole, 150)
    online = dict(read_table(f"ark:{golden}/arch/ivectors_online.ark", MATRIX))
    assert_matches(golden, model, "output_online.ark", online, 51)


def test_any_lengths_in_order_with_edges_repeated(tones):
    nnet, rng = read_nnet(tones.exp / "final.mdl"), np.random.default_rng(0)
    lengths = [1, 0, 2, 3, 4, 700, 29, 30, 31, 0]
    inputs = [
        NetworkInput(Utterance(f"u{number}", "s"), rng.normal(size=(length, 40)).astype(np.float32))
        for number, length in enumerate(lengths)
    ]
    found, affine = outputs(nnet, inputs, frames_per_chunk=30), nnet.components["a"]
    assert list(found) == [item.utterance.key for item in inputs]
    for item, length in zip(inputs, lengths, strict=True):
        frames = np.clip(np.arange(0, length, 3)[:, None] + [-1, 0, 2], 0, length - 1)
        expected = item.features[frames].reshape(-1, 120) @ affine.linear_params.T + affine.bias_params
        assert_allclose(found[item.utterance.key], expected, atol=TOLERANCE)
    affine.bias_params[0] = np.inf
    with pytest.raises(DataError, match="u0: the network's outputs are NaN or infinite"):
        outputs(nnet, inputs)


def test_batches_shrink_when_memory_is_short(tones, monkeypatch):
    nnet, features = read_nnet(tones.exp / "final.mdl"), np.random.default_rng(0).normal(size=(700, 40))
    inputs = [NetworkInput(Utterance("u", "s"), features.astype(np.float32))]
    expected, forward = outputs(nnet, inputs, 30)["u"], Forward.__call__

    def limited(self, inputs, times):
        if inputs["input"].values.shape[1] > 2:
            raise MemoryError
        return forward(self, inputs, times)

    monkeypatch.setattr(Forward, "__call__", limited)
    assert_allclose(outputs(nnet, inputs, 30)["u"], expected, atol=TOLERANCE)
