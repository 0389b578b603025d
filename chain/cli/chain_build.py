import shlex
from pathlib import Path

from chain.builder.build import BuildOptions, run_build
from chain.cli.command import command


@command("chain-build", example="chain-build --language=en data/train out")
def main(source: Path, out_dir: Path, *, opts: BuildOptions) -> None:
    """From recordings and their transcripts to OUT_DIR/model, for Vosk, and OUT_DIR/report.html.

    SOURCE is whatever chain-import takes. The same command goes on after a stop, or after you have edited a
    file in OUT_DIR/data. --init adapts a model. The options from --use-gpu on are those of chain-train.
    """
    built = run_build(source, out_dir, opts)
    print(built.wer)
    print(f"The report is {built.report}. To transcribe a file:")
    print(f"  chain-transcribe {shlex.quote(str(built.model))} AUDIO")
