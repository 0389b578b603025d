from pathlib import Path

from chain.cli.command import command
from chain.decode.export import ExportOptions, export


@command(
    "chain-export", example="chain-export --weights=exp/chain/decode exp/chain exp/chain/graph vosk-model"
)
def main(exp_dir: Path, graph_dir: Path, out_dir: Path, *, opts: ExportOptions) -> None:
    """Write a model folder for Vosk. A model whose features Vosk cannot reproduce is refused."""
    export(exp_dir, graph_dir, out_dir, opts)
