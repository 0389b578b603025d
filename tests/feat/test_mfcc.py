import dataclasses

import kaldi_native_fbank as knf
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from chain.errors import OptionError
from chain.feat.mfcc import MfccOptions, compute_mfcc
from chain.io.conf import write_conf
from chain.io.holders import MATRIX
from chain.io.table import read_table
from support.audio import sound

# Both sides work in float32, and the lifter scales values to about 100.
TOLERANCE = 2e-3


def mfcc(samples, opts, seed=0):
    return compute_mfcc(samples, opts, np.random.default_rng(seed))


@given(
    num_samples=st.integers(0, 3000),
    rate=st.sampled_from([8000, 16000, 22050]),
    snip_edges=st.booleans(),
    use_energy=st.booleans(),
)
def test_matches_an_independent_implementation(num_samples, rate, snip_edges, use_energy):
    samples = sound(1, rate)[:num_samples]
    theirs = knf.MfccOptions()
    theirs.use_energy, theirs.mel_opts.num_bins = use_energy, 23
    theirs.frame_opts.samp_freq, theirs.frame_opts.snip_edges, theirs.frame_opts.dither = rate, snip_edges, 0
    computer = knf.OnlineMfcc(theirs)
    computer.accept_waveform(rate, samples.astype(np.float32))
    computer.input_finished()
    expected = np.array([computer.get_frame(t) for t in range(computer.num_frames_ready)]).reshape(-1, 13)
    actual = mfcc(samples, MfccOptions(rate, snip_edges=snip_edges, use_energy=use_energy, dither=0))
    assert_allclose(actual, expected, atol=TOLERANCE)


@pytest.mark.parametrize(
    "opts",
    [
        MfccOptions.high_resolution(8000),
        MfccOptions.high_resolution(44100),
        MfccOptions(window_type="hamming", htk_compat=True, raw_energy=False, snip_edges=False),
        MfccOptions(window_type="blackman", blackman_coeff=0.4, htk_compat=True, use_energy=False),
        MfccOptions(window_type="sine", round_to_power_of_two=False, cepstral_lifter=0, energy_floor=1e10),
        MfccOptions(window_type="hanning", remove_dc_offset=False, frame_length=20, frame_shift=7.5),
        MfccOptions(window_type="rectangular", preemphasis_coefficient=0, high_freq=5000),
    ],
)
def test_kaldi_reads_our_conf_and_computes_the_same(kaldi, tmp_path, opts):
    opts, rate = dataclasses.replace(opts, dither=0), int(opts.sample_frequency)
    samples = sound(3, rate)
    soundfile.write(tmp_path / "a.wav", samples, rate)
    write_conf(tmp_path / "mfcc.conf", opts)
    kaldi("echo a a.wav | compute-mfcc-feats --config=mfcc.conf scp:- ark:feats.ark", cwd=tmp_path)
    assert MfccOptions.read(tmp_path / "mfcc.conf") == opts
    assert_allclose(
        mfcc(samples, opts), dict(read_table(f"ark:{tmp_path}/feats.ark", MATRIX))["a"], atol=TOLERANCE
    )


def test_dither_is_seeded_and_has_kaldis_strength():
    silence, opts = np.zeros(20 * 16000), MfccOptions()
    assert_array_equal(mfcc(silence, opts, 1), mfcc(silence, opts, 1))
    assert (mfcc(silence, opts, 1) != mfcc(silence, opts, 2)).any()
    assert mfcc(silence, opts)[:, 0].mean() == pytest.approx(np.log(400), abs=0.03)


@pytest.mark.parametrize(
    "line, message",
    [
        ("--num-cep=13", r"mfcc.conf:2: --num-cep=13"),
        ("--num-ceps=40", r"mfcc.conf: --num-ceps=40 is more"),
        ("--high-freq=9000", r"mfcc.conf: .*not a band"),
        ("--frame-shift=0", r"mfcc.conf: --frame-shift=0"),
    ],
)
def test_bad_conf_is_named(tmp_path, line, message):
    (tmp_path / "mfcc.conf").write_text(f"--use-energy=false  # a comment\n{line}\n")
    with pytest.raises(OptionError, match=message):
        MfccOptions.read(tmp_path / "mfcc.conf")


def test_a_value_may_stand_in_quotes(tmp_path):
    (tmp_path / "mfcc.conf").write_text("--sample-frequency=\"8000\"\n--window-type='hamming'\n")
    assert MfccOptions.read(tmp_path / "mfcc.conf") == MfccOptions(8000, window_type="hamming")
