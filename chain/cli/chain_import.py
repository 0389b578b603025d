from pathlib import Path

from chain.cli.command import command
from chain.data.importers.importer import ImportOptions, import_corpus


@command("chain-import", example="chain-import --language=es recordings corpus")
def main(source: Path, out_dir: Path, *, opts: ImportOptions) -> None:
    """Turn recordings and their transcripts into the data folders OUT_DIR/train, dev and test.

    SOURCE is a folder of audio with .txt, .lab, .srt, .vtt or .TextGrid files; a CSV, TSV or JSONL list, or
    a folder with some (Common Voice, NeMo, Hugging Face, LJSpeech); Lhotse's manifests; LibriSpeech; or
    Kaldi's data folders. Its own split is kept, and otherwise dev and test are held out by speaker.
    """
    import_corpus(source, out_dir, opts)
