"""The sound of any audio or video file, decoded by FFmpeg. Only this module talks to `av`.

FFmpeg is handed an open file and is allowed no protocol, so a playlist cannot make it open a file or a URL.
It reads a damaged file as far as it can and says nothing, so what it gives is compared with what the file
promises.
"""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import av
import numpy as np

from chain.errors import FormatError

INT16_SCALE = 32768

_OPTIONS = {"protocol_whitelist": "none", "max_probe_packets": "1"}
_LIVE_OPTIONS = _OPTIONS | {"analyzeduration": "200000"}  # microseconds of sound before the first block
# Without this, av refuses a file whose tags are not UTF-8. Version 19, which needs Python 3.12, lacks it.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
_FOR_A_STREAM = "; send raw samples as WAV, and name an M4A or MP4 file, which cannot be read as it arrives"
_HEADERLESS = {".gsm": "gsm", ".g722": "g722"}
_EXACT_SEEKING = ("wav", "flac", "ogg", "mp3", "mov")
_STATED_LENGTH = ("flac", "ogg", "mov", "matroska", "nistsphere", "aiff", "au", "wav")  # not estimated
_LOSSY_PADDING, _LOSSLESS_PADDING = 0.2, 0.01  # seconds by which a whole file may fall short of it
_UNKNOWN_SIZE = 0x7FFF0000  # programs that write WAV to a pipe put a size above this in the header
_MAX_WAV_CHUNKS, _WAV_SLACK = 100, 256
_MAX_OGG_PAGE = 65307
_OPUS_BANDS = (8000, 12000, 16000, 24000)


@contextmanager
def open_media(file: Any, label: str, suffix: str) -> Iterator["Media"]:
    """`suffix` tells the formats that have no header, such as .gsm. `label` names the file in errors."""
    source = SimpleNamespace(read=file.read1, name=f"audio{suffix if suffix.isascii() else ''}")
    options = _OPTIONS if file.seekable() else _LIVE_OPTIONS
    if file.seekable():
        source.seek, source.tell = (lambda offset, whence: _seek(file, offset, whence)), file.tell
    try:
        form = _HEADERLESS.get(suffix.lower())
        with av.open(source, "r", form, container_options=options, **_ANY_TAGS) as container:
            streams = container.streams.audio
            if not streams or streams[0].codec_context is None:
                raise FormatError(f"{label}: not readable as audio: it has no sound in a known encoding")
            yield Media(container, file, label)
    except av.FFmpegError as error:
        remedy = "" if file.seekable() else _FOR_A_STREAM
        raise FormatError(f"{label}: not readable as audio: {error.strerror}{remedy}") from None


class Media:
    """The first audio stream of a file.

    rate: that of `blocks`. recorded_rate: that of the sound, which is lower where Opus was given a lower one.
    intact_seconds: once `blocks` has ended, the time at which the file is cut off or damaged, if it is.
    """

    def __init__(self, container: Any, file: Any, label: str) -> None:
        self._container, self._file, self._label = container, file, label
        self._stream = container.streams.audio[0]
        self._decoder = decoder = self._stream.codec_context
        self._format = container.format.name.partition(",")[0]
        self._origin = float((self._stream.start_time or 0) * self._stream.time_base)
        self.rate = self.recorded_rate = decoder.sample_rate
        self.intact_seconds: float | None = None
        if decoder.name == "opus" and decoder.extradata:
            given = int.from_bytes(decoder.extradata[12:16], "little")
            self.recorded_rate = next((rate for rate in _OPUS_BANDS if 0 < given <= rate), self.rate)
            self._decoder = av.CodecContext.create("libopus", "r")  # the reference, as other programs use
            self._decoder.extradata, self._decoder.layout = decoder.extradata, decoder.layout
        elif decoder.name == "flac":
            decoder.options = {"err_detect": "crccheck+explode"}

    @property
    def seconds(self) -> float:
        """0 if it is not known without decoding."""
        has_steady_rate = self._format in ("caf", "w64", *_HEADERLESS.values())
        return (self._container.duration or 0) / av.time_base if has_steady_rate else self._stated_seconds()

    def blocks(self, size: int, start: int = 0) -> Iterator[np.ndarray]:
        """float32 (channels, about `size`) on the scale of 16-bit integers, from the second `start` on.

        After a jump to `start`, a lossy decoder takes a few frames to settle.
        """
        queue, first = av.AudioFifo(), start * self.rate
        for position, frame in self._frames(start):
            if position + frame.samples <= first:
                continue
            if not queue.samples_written:
                lead = position - first
            frame.pts = None
            try:
                queue.write(frame)
            except ValueError:
                raise FormatError(
                    f"{self._label}: its sample rate or channels change at {position / self.rate:.1f} s; "
                    "save it again as one recording"
                ) from None
            if queue.samples >= size:
                yield _samples(queue.read(), lead)
                lead = 0
        if queue.samples:
            yield _samples(queue.read(), lead)

    def _frames(self, start: int) -> Iterator[tuple[int, Any]]:
        """Each frame, with the number of its first sample."""
        stream, is_lossless = self._stream, self._decoder.codec.lossless
        padding = _LOSSLESS_PADDING if is_lossless else _LOSSY_PADDING
        unplaced = 0  # frames until the position is known; a lossy decoder may shorten its first
        if start > 0 and self._format in _EXACT_SEEKING and self._file.seekable():
            last = max(0, (stream.duration or 0) - int(1 / stream.time_base))
            self._container.seek(min(int((start + self._origin) / stream.time_base), last), stream=stream)
            unplaced = 1 if is_lossless else 2
        position, lost, late, first_loss, frame = 0, 0.0, 0.0, None, None
        for packet in self._container.demux(stream):
            try:
                frames = self._decoder.decode(packet)
            except av.FFmpegError:
                if not unplaced:  # a tag or junk between packets takes no time
                    lost += float((packet.duration or 0) * stream.time_base)
                    first_loss = position if first_loss is None else first_loss
                continue
            for frame in frames:
                late = (frame.time or 0) - self._origin - position / self.rate
                if unplaced:
                    position, unplaced = position + round(late * self.rate), unplaced - 1
                elif late > padding and first_loss is None:
                    first_loss = position
                if not unplaced:
                    yield position, frame
                position += frame.samples
        if frame is None and first_loss is not None:
            raise FormatError(f"{self._label}: not readable as audio: none of it can be decoded")
        pauses = max(late, 0) if self._format in ("matroska", "mov") else 0  # recorders leave them out
        if max(lost, self._stated_seconds() - position / self.rate - pauses) > padding or self._ends_early():
            self.intact_seconds = (position if first_loss is None else first_loss) / self.rate

    def _stated_seconds(self) -> float:
        """0 if the file does not say. An MP3 says so in the header that also gives the encoder's delay."""
        if self._format not in _STATED_LENGTH and not (self._format == "mp3" and self._origin):
            return 0
        if self._stream.duration is not None:
            return float(self._stream.duration * self._stream.time_base)
        return (self._container.duration or 0) / av.time_base if len(self._container.streams) == 1 else 0

    def _ends_early(self) -> bool:
        """For the two formats whose length FFmpeg takes from what is there."""
        check = {"wav": _wav_ends_early, "ogg": _ogg_ends_early}.get(self._format)
        return bool(check and self._file.seekable() and check(self._file, self._file.seek(0, os.SEEK_END)))


def _seek(file: io.IOBase, offset: int, whence: int) -> int:
    """A damaged header may point anywhere. FFmpeg takes a negative result as a failure."""
    try:
        return file.seek(offset, whence)
    except (OSError, ValueError, OverflowError):
        return -1


def _samples(frame: Any, lead: int) -> np.ndarray:
    """(channels, samples), with `lead` zeros in front, or without the first -`lead` samples."""
    values = frame.to_ndarray()
    if not frame.format.is_planar:
        values = values.reshape(frame.samples, -1).T
    with np.errstate(all="ignore"):
        samples = values.astype(np.float32, order="C")
        if values.dtype.kind == "u":
            samples -= 128
        samples *= INT16_SCALE if values.dtype.kind == "f" else 2.0 ** (16 - 8 * values.itemsize)
    return np.pad(samples, ((0, 0), (lead, 0))) if lead > 0 else samples[:, -lead:]


def _wav_ends_early(file: Any, size: int) -> bool:
    """Some programs count the header into the length, and some write an estimate or a placeholder."""
    place = 12
    for _ in range(_MAX_WAV_CHUNKS):
        file.seek(place)
        kind, length = struct.unpack("<4sI", file.read(8).ljust(8, b"\xff"))
        if kind == b"data":
            return size + _WAV_SLACK < length < min(_UNKNOWN_SIZE, max(100 * size, 1 << 26))
        place += 8 + length + length % 2
    return False


def _ogg_ends_early(file: Any, size: int) -> bool:
    """Whether the last page is incomplete. Its byte 26 counts its segments, whose lengths follow."""
    file.seek(max(0, size - _MAX_OGG_PAGE))
    page = b"OggS\0" + file.read().rpartition(b"OggS\0")[2]
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
