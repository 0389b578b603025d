"""Reading the front end of Kaldi's and Vosk's folders."""

import pytest

from chain.errors import DataError, OptionError
from chain.feat.front_end import FrontEnd, FrontEndOptions
from support.audio import write_files
from support.ivectors import write_random_extractor

STATS = ["[ 1 2 3 10", "4 5 6 0 ]"]
MOVED = "/where/it/was/tdnn_online"
ONLINE = [f"--cmvn-config={MOVED}/conf/online_cmvn.conf", f"--global-cmvn-stats={MOVED}/global_cmvn.stats"]


@pytest.mark.parametrize(
    "files, mode, window",
    [
        ({"cmvn_opts": ["--norm-means=false"], "global_cmvn.stats": STATS}, "none", 600),
        ({"cmvn_opts": ["--config=conf/recipe.conf"], "global_cmvn.stats": STATS}, "speaker", 50),
        (
            {"cmvn_opts": ["--config=conf/recipe.conf"], "global_cmvn.stats": STATS, "online_cmvn": []},
            "online",
            50,
        ),
        (
            {
                "conf/online.conf": ONLINE,
                "conf/online_cmvn.conf": ["--cmn-window=70"],
                "global_cmvn.stats": STATS,
            },
            "online",
            70,
        ),
        ({"conf/online.conf": ["--feature-type=mfcc"], "conf/online_cmvn.conf": []}, "none", 600),
        ({"am/global_cmvn.stats": STATS}, "online", 600),
        ({"mfcc.conf": [], "global_cmvn.stats": STATS}, "online", 600),
    ],
)
def test_normalisation_is_found_in_every_layout(tmp_path, files, mode, window):
    write_files(tmp_path, {"conf/recipe.conf": ["--cmn-window=50"]})
    cmvn = FrontEnd.read(write_files(tmp_path / "exp/chain/tdnn", files)).cmvn
    assert (cmvn.mode, cmvn.opts.cmn_window) == (mode, window)
    assert mode != "online" or cmvn.global_stats[0].tolist() == [1, 2, 3, 10]


@pytest.mark.parametrize(
    "files, message",
    [
        ({"conf/online.conf": ["--add-pitch=true"]}, "takes pitch features"),
        ({"conf/online.conf": ["--feature-type=plp"]}, "takes plp features"),
        ({"pitch.conf": []}, "takes pitch features"),
        ({"conf/online.conf": ONLINE}, "online_cmvn.conf, which is missing"),
        ({"conf/ivector_extractor.conf": ["--posterior-scale=0.5"]}, "--posterior-scale=0.1 only"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, files, message):
    write_random_extractor(tmp_path / "ivector_extractor", 3, 2)
    with pytest.raises(DataError, match=message):
        FrontEnd.read(write_files(tmp_path, files))


def test_kaldis_extractor_is_found_and_checked_by_its_id(tmp_path):
    for name in "ab":
        write_random_extractor(
            write_files(tmp_path / f"exp/nnet3_{name}/extractor", {"final.ie.id": [name]}), 3, 2
        )
    front_end = FrontEnd.read(model := write_files(tmp_path / "exp/chain/tdnn", {"final.ie.id": ["b"]}))
    assert front_end.ivectors.folder == tmp_path / "exp/nnet3_b/extractor"
    with pytest.raises(OptionError, match="another extractor"):
        front_end.completed_by(FrontEndOptions(ivector_extractor=tmp_path / "exp/nnet3_a/extractor"), model)


def test_options_may_complete_a_model_but_not_contradict_it(tmp_path):
    write_files(tmp_path, {"same.conf": ["--dither=0"], "other.conf": ["--high-freq=3800"]})
    known = FrontEnd.read(write_files(tmp_path, {"conf/mfcc.conf": [], "cmvn_opts": ["--norm-means=false"]}))
    known.completed_by(FrontEndOptions(tmp_path / "same.conf", "none"), tmp_path)
    for opts in (FrontEndOptions(mfcc_config=tmp_path / "other.conf"), FrontEndOptions(cmvn="speaker")):
        FrontEnd().completed_by(opts, tmp_path)
        with pytest.raises(OptionError, match="the model was trained with"):
            known.completed_by(opts, tmp_path)
