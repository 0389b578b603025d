"""A copy of a data folder with its features in a Kaldi archive."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

from chain.data.check import CheckedData, CheckOptions, check_data, write_skipped
from chain.data.data_dir import DataDir
from chain.data.features import map_features
from chain.errors import DataError
from chain.feat.front_end import FrontEnd
from chain.feat.mfcc import MfccOptions
from chain.io.conf import write_conf
from chain.io.files import open_output
from chain.io.folders import check_output_folder, updated_directory
from chain.io.holders import MATRIX
from chain.io.text import write_lines
from chain.options import group, option

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ComputeFeatsOptions:
    mfcc_config: Path | None = option(None, "Kaldi's mfcc.conf. Default: 40 MFCCs that suit the sample rate")
    srand: int = option(0, "Seed of the dither")
    check: CheckOptions = group(CheckOptions())


def compute_feats(data_dir: Path, out_dir: Path, opts: ComputeFeatsOptions) -> None:
    data = dataclasses.replace(DataDir.read(data_dir), has_features=False)
    if not data.has_audio:
        raise DataError(f"{data_dir}: has no wav.scp, so there is no audio to compute features from")
    if (out_dir / "wav.scp").exists() and (
        out_dir.samefile(data_dir) or not (out_dir / "feats.ark").exists()
    ):
        raise DataError(f"{out_dir}: is a data folder already, and is not overwritten; name a new folder")
    check_output_folder(out_dir, "data")
    front_end = FrontEnd(None if opts.mfcc_config is None else MfccOptions.read(opts.mfcc_config))
    checked = check_data(data, front_end, opts.check)
    with updated_directory(out_dir) as folder:
        checked.data.write(folder)
        write_skipped(folder / "skipped.txt", checked.skipped)
        _write_features(checked, folder, out_dir.resolve() / "feats.ark", opts.srand)
        for optional in ("segments", "text"):
            (out_dir / optional).unlink(missing_ok=True)
    logger.info(
        "Wrote the features of %d utterances (%.2f hours) to %s; %d skipped",
        *(len(checked.data), checked.hours, out_dir, len(checked.skipped)),
    )


def _write_features(checked: CheckedData, folder: Path, final_archive: Path, seed: int) -> None:
    """The script names the archive where it will be once the folder is complete."""
    mfcc, places = checked.front_end.mfcc, {}
    with open_output(folder / "feats.ark") as archive:
        for key, features in map_features(lambda u, features: (u.key, features), checked.data, mfcc, seed):
            archive.write(f"{key} ".encode())
            places[key] = archive.tell(), len(features)
            MATRIX.store(features, archive, binary=True)
    write_lines(folder / "feats.scp", (f"{key} {final_archive}:{places[key][0]}" for key in sorted(places)))
    write_lines(folder / "utt2num_frames", (f"{key} {places[key][1]}" for key in sorted(places)))
    write_lines(folder / "frame_shift", [f"{checked.front_end.frame_seconds:g}"])
    (folder / "conf").mkdir()
    write_conf(folder / "conf/mfcc.conf", mfcc)
