"""A copy of a data folder with its features in a Kaldi archive."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.data.check import CheckOptions, check_data, write_skipped
from chain.data.data_dir import DataDir, Utterance, fits_on_a_line
from chain.data.origins import ARCHIVE, ORIGINS, audio_stamps, origin_line
from chain.data.reading import features_checksum
from chain.data.source import GMM_DIMS
from chain.errors import DataError
from chain.feat.front_end import FrontEnd
from chain.feat.mfcc import MfccOptions
from chain.io.conf import write_conf
from chain.io.files import open_output
from chain.io.folders import output_folder
from chain.io.holders import MATRIX
from chain.io.text import write_lines
from chain.options import group, option

logger = logging.getLogger(__name__)

_ALWAYS = (
    ARCHIVE,
    "feats.scp",
    "wav.scp",
    "utt2spk",
    "spk2utt",
    "utt2num_frames",
    "frame_shift",
    "conf/mfcc.conf",
)
_MAYBE = ("skipped.txt", ORIGINS, "segments", "text", "cmvn.scp")


@dataclass(frozen=True)
class ComputeFeatsOptions:
    mfcc_config: Path | None = option(None, "Kaldi's mfcc.conf. Default: 40 MFCCs that suit the sample rate")
    srand: int = option(0, "Seed of the dither")
    check: CheckOptions = group(CheckOptions())


def compute_feats(data_dir: Path, out_dir: Path, opts: ComputeFeatsOptions) -> None:
    """As in Kaldi, a skipped utterance lacks only its features, so that decoding still counts its words."""
    data = dataclasses.replace(DataDir.read(data_dir), has_features=False)
    if not data.has_audio:
        raise DataError(f"{data_dir}: has no wav.scp, so there is no audio to compute features from")
    if out_dir.exists() and out_dir.samefile(data_dir):
        raise DataError(f"{out_dir}: is a data folder already, and is not overwritten; name a new folder")
    if not fits_on_a_line(final_archive := f"{out_dir.resolve() / ARCHIVE}"):
        raise DataError(
            f"{out_dir}: its full path is not UTF-8 text, as feats.scp needs; name another folder"
        )
    if opts.mfcc_config is None and data.mfcc is not None and data.mfcc.num_ceps in GMM_DIMS:
        data = dataclasses.replace(data, mfcc=None)
    front_end = FrontEnd(None if opts.mfcc_config is None else MfccOptions.read(opts.mfcc_config))
    stamps = {u.key: audio_stamps(u) for u in data.utterances}
    entries: dict[str, str] = {}
    checksums: dict[str, int] = {}
    with output_folder(out_dir, "data", _ALWAYS, _MAYBE) as folder:
        with open_output(folder / ARCHIVE) as archive:

            def keep(utterance: Utterance, features: np.ndarray) -> None:
                archive.write(f"{utterance.key} ".encode())
                entries[utterance.key] = f"{final_archive}:{archive.tell()}"
                checksums[utterance.key] = features_checksum(features)
                MATRIX.store(features, archive, binary=True)

            checked = check_data(data, front_end, opts.check, keep=keep, seed=opts.srand)
        data.write(folder)
        write_skipped(folder / "skipped.txt", checked.skipped)
        write_lines(folder / "feats.scp", (f"{key} {entries[key]}" for key in sorted(entries)))
        origins = (origin_line(key, entries.get(key), checksums.get(key, 0), stamps[key]) for key in stamps)
        write_lines(folder / ORIGINS, origins)
        write_lines(
            folder / "utt2num_frames", (f"{key} {count}" for key, count in checked.num_frames.items())
        )
        write_lines(folder / "frame_shift", [f"{checked.front_end.frame_seconds:g}"])
        (folder / "conf").mkdir()
        write_conf(folder / "conf/mfcc.conf", checked.front_end.mfcc)
    logger.info(
        "Wrote the features of %d utterances (%.2f hours) to %s; %d skipped",
        *(len(checked.data), checked.hours, out_dir, len(checked.skipped)),
    )
