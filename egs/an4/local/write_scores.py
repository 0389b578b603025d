"""Write the encoder's outputs for a data folder as a Kaldi archive, for chain-decode --scores."""

import argparse
import struct
import sys
from pathlib import Path

import torch
from encoder import FACTOR, Encoder

from chain import ChainError
from chain.torch import ChainDataset


def archive_entry(key, matrix):
    rows, columns = matrix.shape
    return f"{key} \0BFM ".encode() + struct.pack("<bibi", 4, rows, 4, columns) + matrix.numpy().tobytes()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("exp_dir", "data_dir", "archive"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()

    weights = torch.load(args.exp_dir / "encoder.pt", weights_only=True)
    dataset = ChainDataset(args.data_dir, None, args.exp_dir)
    model = Encoder(dataset.feature_dim, len(weights["output.bias"])).eval()
    model.load_state_dict(weights)
    with (unfinished := args.archive.with_suffix(".tmp")).open("wb") as archive:
        for keys, features, lengths, _ in dataset:
            outputs, _ = model(features, lengths)
            for key, output, length in zip(keys, outputs, lengths.tolist(), strict=True):
                archive.write(archive_entry(key, output[: -(-length // FACTOR)]))
    unfinished.replace(args.archive)


if __name__ == "__main__":
    try:
        main()
    except (ChainError, OSError) as error:
        sys.exit(str(error))
