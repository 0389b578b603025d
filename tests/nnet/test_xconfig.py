import dataclasses

import numpy as np
import pytest

from chain.errors import ChainError
from chain.nnet.config import nnet_from_config
from chain.nnet.model import read_nnet, write_model
from chain.nnet.xconfig.network import LAYER_TYPES, nnet_from_xconfig

SMALL = """\
input dim=6 name=input
relu-batchnorm-layer name=a input=Append(-1,0,1) dim=16
tdnnf-layer name=b dim=16 bottleneck-dim=4 time-stride=3
output-layer name=output dim=${num_targets} include-log-softmax=false
"""


def assert_same_but_for_random_values(ours, theirs):
    assert ours.nodes == theirs.nodes
    assert list(ours.components) == list(theirs.components)
    for name, component in ours.components.items():
        other = theirs.components[name]
        assert type(component) is type(other)
        for field in dataclasses.fields(component):
            value, expected = getattr(component, field.name), getattr(other, field.name)
            if not isinstance(value, np.ndarray):
                assert value == (pytest.approx(expected) if isinstance(value, float) else expected), (
                    name,
                    field.name,
                )
            elif getattr(component, "updatable", False):
                assert value.shape == expected.shape and value.dtype == np.float32
                # Five standard errors of the difference between two sample deviations.
                assert value.std() == pytest.approx(expected.std(), rel=5 / value.size**0.5), name
            else:
                np.testing.assert_allclose(value, expected, atol=1e-6)


@pytest.mark.parametrize("folder", ["lattice", "e2e", "arch/tdnnf_ivector", "arch/cnn_tdnnf"])
def test_golden_xconfig_expands_to_kaldis_config(golden, monkeypatch, folder):
    monkeypatch.chdir(golden)
    ours = nnet_from_xconfig((golden / folder / "network.xconfig").read_text(), 1)
    assert_same_but_for_random_values(
        ours, nnet_from_config((golden / folder / "final.config").read_text(), 2)
    )


@pytest.mark.parametrize("folder", ["lattice", "e2e", "arch/tdnnf_ivector", "arch/cnn_tdnnf"])
def test_initialisation_matches_nnet3_init(golden, kaldi, monkeypatch, tmp_path, folder):
    monkeypatch.chdir(golden)
    kaldi(f"nnet3-init {folder}/final.config {tmp_path}/0.raw")
    ours = nnet_from_config((golden / folder / "final.config").read_text())
    assert_same_but_for_random_values(ours, read_nnet(tmp_path / "0.raw"))


def every_layer_type():
    options = {
        "tdnnf-layer": "dim=12 bottleneck-dim=4 context=left-only dropout-proportion=0.1",
        "prefinal-layer": "big-dim=12 small-dim=4",
        "combine-feature-maps-layer": "height=3 num-filters1=1 num-filters2=2 num-filters3=1",
        "dim-range-component": "dim=5 dim-offset=2",
    }
    convolution = "height-in=6 height-out=3 height-subsample-out=2 num-filters-out=4 "
    convolution += "time-offsets=-1,0 height-offsets=0,1"
    lines = ["input name=input dim=12"]
    for index, (kind, expand) in enumerate(LAYER_TYPES.items()):
        if kind not in ("fixed-affine-layer", "output-layer"):
            default = {"conv_layer": convolution, "basic_layer": "dim=8 bottleneck-dim=3"}.get(
                expand.__name__, ""
            )
            default = "dim=8" if expand.__name__ in ("linear_component", "affine_component") else default
            lines.append(f"{kind} name=layer{index} input=input {options.get(kind, default)}")
    return "\n".join(
        [*lines, "output-layer name=output input=Append([-1], layer0@-2) dim=7 bottleneck-dim=2"]
    )


def test_kaldi_reads_every_layer_type(kaldi, tmp_path):
    nnet = nnet_from_xconfig(every_layer_type())
    write_model(tmp_path / "0.raw", nnet)
    info = kaldi(f"nnet3-info {tmp_path}/0.raw").stdout
    assert f"num-parameters: {nnet.num_parameters()}\n" in info
    assert "left-context: 2\nright-context: 0\n" in info


def test_seed_fixes_the_parameters():
    first, again, other = (
        nnet_from_xconfig(SMALL, seed, variables={"num_targets": 9}).components["a.affine"].linear_params
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_variables_comments_and_line_ends():
    text = SMALL.replace("\n", "  # $unknown\r\n\r\n").replace(" dim", "\tdim")
    nnet = nnet_from_xconfig(text, variables={"num_targets": 9})
    assert (nnet.dim("output"), nnet.context(), nnet.input_dims()) == (9, (4, 4), {"input": 6})


def test_quoted_options_reach_the_component():
    text = (
        "input name=input dim=6\nrelu-layer name=a dim=8 ng-affine-options='rank-in=2 alpha=3' max-change=1"
    )
    affine = nnet_from_xconfig(text).components["a.affine"]
    assert (affine.rank_in, affine.alpha_out, affine.max_change) == (2, 3, 1)


def test_a_repeated_key_means_what_it_does_in_kaldi():
    assert nnet_from_xconfig("input name=input dim=6 dim=7").dim("input") == 7
    assert nnet_from_config("input-node name=input dim=6 dim=7").dim("input") == 6


@pytest.mark.parametrize(
    "line, message",
    [
        ("fast-lstmp-layer name=a cell-dim=8", "recurrent"),
        ("attention-relu-renorm-layer name=a", "attention"),
        ("relu-batchnrom-layer name=a dim=8", "closest is relu-batchnorm-layer"),
        ("relu-layer name=a", "dim=... is missing"),
        ("relu-layer name=a dim=eight", "dim=eight should be a positive integer"),
        ("relu-layer name=a dim=8 l2-regularise=1", "unknown option l2-regularise"),
        ("relu-layer name=a dim=$width", r"\$width has no value"),
        ("relu-layer name=a dim=8 input=b", "no earlier layer is named b"),
        ("relu-layer name=a dim=8 input=[-2]", "before the first"),
        ("relu-layer name=input dim=8", "already a layer"),
        ("relu-layer name=a dim=2000000000", "at most 262144"),
        ("relu-layer name=a dim=262144 bottleneck-dim=262143", "parameters"),
        ("tdnnf-layer name=a dim=8 bottleneck-dim=2", "bypass-scale=0"),
        ("delta-layer name=a input=Append(0,1)", "one layer"),
        ("fixed-affine-layer name=a affine-transform-file=missing/lda.mat", "missing/lda.mat"),
    ],
)
def test_errors_name_the_line(line, message):
    with pytest.raises(ChainError, match=f"^net.xconfig:3: .*{message}"):
        nnet_from_xconfig(f"input name=input dim=6\n\n{line}", source="net.xconfig")
