import gzip
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chain.errors import ChainError, FormatError
from chain.io.stream import Reader, to_bytes
from chain.nnet.components.registry import COMPONENT_TYPES, component_type
from chain.nnet.config import nnet_from_config
from chain.nnet.model import read_model, read_nnet, write_model
from chain.nnet.nnet import Nnet
from support.networks import assert_networks_close, every_component

BINARY = to_bytes(every_component().write)
TEXT = to_bytes(every_component().write, binary=False)


def read(data, binary=True):
    return Nnet.read(Reader.from_bytes(data, "net.raw", binary))


def read_component(text):
    reader = Reader.from_bytes(text.encode(), binary=False)
    return component_type(reader.token()[1:-1]).read(reader)


def test_the_test_network_has_every_type_but_one():
    present = {type(component) for component in every_component().components.values()}
    assert [kind.__name__ for kind in set(COMPONENT_TYPES) - present] == ["FixedBiasComponent"]


@given(seed=st.integers(0, 1000), binary=st.booleans())
def test_round_trip(seed, binary):
    nnet = every_component(seed)
    data = to_bytes(nnet.write, binary)
    again = read(data, binary)
    assert_networks_close(again, nnet)
    assert to_bytes(again.write, binary) == data


def test_text_with_windows_line_ends(tmp_path):
    (tmp_path / "a net.raw").write_bytes(b"\xef\xbb\xbf" + TEXT.replace(b"\n", b"\r\n"))
    assert to_bytes(read_nnet(tmp_path / "a net.raw").write, binary=False) == TEXT


@pytest.mark.parametrize(
    "name",
    [
        *("lattice/final.mdl", "lattice/0.raw", "lattice/init.raw", "lattice/grad.raw", "e2e/0.mdl"),
        *("arch/tdnnf_ivector/model.mdl", "arch/cnn_tdnnf/model.mdl"),
    ],
)
def test_golden_bytes_come_back(golden, tmp_path, name):
    write_model(tmp_path / "copy", (read_model if name.endswith(".mdl") else read_nnet)(golden / name))
    assert (tmp_path / "copy").read_bytes() == (golden / name).read_bytes()


@pytest.mark.parametrize("folder", ["tdnnf_ivector", "cnn_tdnnf"])
def test_golden_text_comes_back(golden, folder):
    text = gzip.decompress((golden / "arch" / folder / "model.raw.txt.gz").read_bytes())
    nnet = read(text, binary=False)
    assert to_bytes(nnet.write, binary=False) == text
    assert_networks_close(nnet, read_nnet(golden / "arch" / folder / "model.mdl"))


@pytest.mark.parametrize("binary", [True, False])
def test_kaldi_copies_every_component(kaldi, tmp_path, binary):
    nnet = every_component()
    write_model(tmp_path / "ours", nnet, binary=binary)
    kaldi(f"nnet3-copy --binary={not binary} ours theirs", cwd=tmp_path)
    assert_networks_close(read_nnet(tmp_path / "theirs"), nnet)
    context = re.findall(r"(?:left|right)-context: (\d+)", kaldi("nnet3-info ours", cwd=tmp_path).stdout)
    assert nnet.context() == tuple(map(int, context)) == (5, 2)


def test_average_matches_kaldi(kaldi, tmp_path):
    nnets = [every_component(seed) for seed in range(3)]
    for index, nnet in enumerate(nnets):
        write_model(tmp_path / f"{index}.raw", nnet)
    kaldi("nnet3-average 0.raw 1.raw 2.raw mean.raw", cwd=tmp_path)
    assert_networks_close(Nnet.average(nnets), read_nnet(tmp_path / "mean.raw"))


def test_average_pools_batchnorm_statistics_and_leaves_its_inputs():
    nnets = [every_component(0), every_component(1)]
    rng = np.random.default_rng(0)
    rows = [rng.normal(1, 2, (30, 4)), rng.normal(-3, 1, (70, 4))]
    for nnet, x in zip(nnets, rows, strict=True):
        batchnorm = nnet.components["batchnorm"]
        batchnorm.stats_mean, batchnorm.stats_var, batchnorm.count = x.mean(0), x.var(0), len(x)
    before = to_bytes(nnets[0].write)
    pooled = Nnet.average(nnets).components["batchnorm"]
    np.testing.assert_allclose(pooled.stats_var, np.vstack(rows).var(0), rtol=1e-6)
    assert to_bytes(nnets[0].write) == before


def test_average_refuses_different_networks():
    other = every_component()
    other.components["tdnn"].time_offsets = (-1, 0)
    with pytest.raises(ChainError, match="component tdnn"):
        Nnet.average([every_component(), other])


def test_older_field_variants():
    affine = read_component(
        "<NaturalGradientAffineComponent> <LearningRate> 0.5 <LinearParams> [ 1 2 ] <BiasParams> [ 3 ] "
        "<RankIn> 20 <RankOut> 80 <UpdatePeriod> 4 <NumSamplesHistory> 2000 <Alpha> 3 <MaxChangePerSample> 0 "
        "<IsGradient> F <UpdateCount> 9 <ActiveScalingCount> 0 <MaxChangeScaleStats> 0 "
        "<NaturalGradientAffineComponent> "
    )
    assert (affine.learning_rate, affine.alpha_out, affine.rank_out) == (0.5, 3, 80)
    tdnn = read_component(
        "<TdnnComponent> <LearningRate> 1 <TimeOffsets> [ 0 1 ] <LinearParams> [ 1 2 ] <BiasParams> [ ] "
        "<OrthonormalConstraint> 0 <UseNaturalGradient> T <NumSamplesHistory> 2000 <Alpha> 2 "
        "<RankInOut> 1 1 </TdnnComponent> "
    )
    assert (tdnn.alpha_in, tdnn.alpha_out, tdnn.bias_params, tdnn.input_dim) == (2, 2, None, 1)
    for kind in ("NoOpComponent", "NormalizeComponent", "RectifiedLinearComponent"):
        old = read_component(f"<{kind}> <Dim> 2 <ValueAvg> [ 1 2 ] <DerivAvg> [ ] <Count> 5 </{kind}> ")
        assert old.output_dim == 2


@given(size=st.integers(0, len(BINARY) - 2))
def test_a_cut_off_file_is_named(size):
    with pytest.raises(FormatError, match=r"^net.raw: .*ends early"):
        read(BINARY[:size])


def test_a_cut_off_file_names_the_component():
    with pytest.raises(FormatError, match=r"component tdnn: .*ends early"):
        read(BINARY[: BINARY.index(b"</TdnnComponent>") - 200])


@given(position=st.integers(0, len(BINARY) - 1), byte=st.integers(0, 255))
def test_damage_is_an_error_or_a_valid_network(position, byte):
    try:
        nnet = read(BINARY[:position] + bytes([byte]) + BINARY[position + 1 :])
    except FormatError as error:
        assert str(error).startswith("net.raw: ")
    else:
        assert len(read(to_bytes(nnet.write)).components) == len(nnet.components)


@pytest.mark.parametrize(
    "old, new, message",
    [
        (b"<NoOpComponent>", b"<LstmNonlinearityComponent>", "component noop: LstmNonlinearity.*recurrent"),
        (b"<NoOpComponent>", b"<RestrictedAttentionComponent>", "RestrictedAttentionComponent.*attention"),
        (b"input=dropout", b"input=Offset(noop, -1)", "recurrent networks .* cycle"),
        (b"input=dropout", b"input=IfDefined(dropout)", "IfDefined.*recurrent"),
        (b"input=dropout", b"input=tdnn", "node plain: its input has dimension 10, but plain takes 12"),
        (b"input=dropout", b"input=nothing", "reads nothing, which is not defined"),
        (b"dim-offset=2", b"dim-offset=5", "columns 5:13"),
        (b"<RequiredTimeOffsets> [ -1 0 2", b"<RequiredTimeOffsets> [ 0", "padding in time"),
        (b"<Epsilon> 0.001", b"", "component batchnorm: .* without <Epsilon>"),
        (b"<ColumnMap> [ 1 2", b"<ColumnMap> [ 1 1", "not a permutation"),
    ],
)
def test_refusals(old, new, message):
    assert old in TEXT
    with pytest.raises(FormatError, match=message):
        read(TEXT.replace(old, new), binary=False)


def test_a_raw_network_is_not_a_model(tmp_path):
    write_model(tmp_path / "0.raw", every_component())
    with pytest.raises(FormatError, match="raw network"):
        read_model(tmp_path / "0.raw")


def test_required_times_follow_subsampling():
    times = every_component().required_times({"output": np.array([0, 3])})
    assert times["batchnorm"].tolist() == [-3, 0, 3]
    assert times["ivector"].tolist() == [0]
    assert "softmax" not in times


def test_context_is_the_worst_over_shifts():
    nnet = nnet_from_config(
        "input-node name=input dim=1\noutput-node name=output input=Round(Offset(input, 1), 4)"
    )
    assert nnet.context() == (2, 1)


def test_parameters_from_files(tmp_path):
    (tmp_path / "m").write_text("[ 1 2 3\n 4 5 6 ]")
    (tmp_path / "v").write_text("[ 7 8 ]")
    components = nnet_from_config(
        f"component name=a type=FixedAffineComponent matrix={tmp_path}/m\n"
        f"component name=b type=FixedBiasComponent bias={tmp_path}/v"
    ).components
    assert components["a"].linear_params.tolist() == [[1, 2], [4, 5]]
    assert components["a"].bias_params.tolist() == [3, 6]
    assert components["b"].bias.tolist() == [7, 8]
