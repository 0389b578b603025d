from pathlib import Path

from chain.cli.command import command
from chain.data.compute_feats import ComputeFeatsOptions, compute_feats


@command("chain-compute-feats", example="chain-compute-feats data/train data/train_hires")
def main(data_dir: Path, out_data_dir: Path, *, opts: ComputeFeatsOptions) -> None:
    """Compute MFCCs on all cores, and write a copy of the data folder with feats.scp and conf/mfcc.conf.

    The other commands compute features as they need them; this one saves that time when a set is used often.
    """
    compute_feats(data_dir, out_data_dir, opts)
