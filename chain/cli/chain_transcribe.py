from pathlib import Path

from chain.cli.command import command
from chain.decode.transcribe import TranscribeOptions, transcribe


@command("chain-transcribe", example="chain-transcribe --format=srt exp/chain call.wav")
def main(model: Path, audio: Path, *more_audio: Path, opts: TranscribeOptions) -> None:
    """Print the words of audio or video files of any length, as text, JSON, subtitles or CTM.

    MODEL is a folder of chain-train, Kaldi or Vosk that holds a graph. An AUDIO may be a folder of
    recordings, or - for a live stream, such as arecord's, whose words are printed as they become final.
    """
    transcribe(model, [audio, *more_audio], opts)
