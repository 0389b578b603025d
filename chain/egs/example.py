"""Kaldi's chain examples (`cegs`): input features and supervision of one or several sequences.

    <Nnet3ChainEg>
      <NumInputs> n   then for each: <NnetIo> name, indexes, matrix </NnetIo>
      <NumOutputs> n  then for each: <NnetChainSup> name, indexes, supervision, weights </NnetChainSup>
    </Nnet3ChainEg>

Derivative weights are `<DW2>` and a vector, the older `<DW>` and one byte each, or absent.
Reading leaves compressed features and graphs as the bytes they are, so a copy costs little more than its
size.
"""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from chain.egs.indexes import Indexes
from chain.io.compressed import CompressedMatrix
from chain.io.stream import Reader, Writer
from chain.io.table import Holder, read_table
from chain.supervision.supervision import Supervision

IVECTOR = "ivector"  # the one input that frame shifts leave alone
MAX_PARTS = 1000  # inputs or outputs of one example

Features = np.ndarray | CompressedMatrix


class ExampleInput(NamedTuple):
    """features: [indexes.num_rows, dim]."""

    name: str
    indexes: Indexes
    features: Features

    @classmethod
    def from_features(cls, name: str, first_time: int, features: Features) -> "ExampleInput":
        return cls(name, Indexes(range(first_time, first_time + features.shape[0])), features)

    def to_array(self) -> np.ndarray:
        """float32 [sequences, frames, dim]."""
        rows = self.features if isinstance(self.features, np.ndarray) else self.features.to_array()
        times, num_sequences, time_major = self.indexes
        if time_major:
            return rows.reshape(len(times), num_sequences, -1).transpose(1, 0, 2)
        return rows.reshape(num_sequences, len(times), -1)

    @classmethod
    def read(cls, reader: Reader) -> "ExampleInput":
        reader.expect("<NnetIo>")
        name, indexes, features = reader.token(), Indexes.read(reader), reader.general_matrix()
        rows, cols = features.shape
        if rows != indexes.num_rows or not cols:
            raise reader.error(f"the input {name} has {indexes.num_rows} indexes but {rows} x {cols} values")
        reader.expect("</NnetIo>")
        return cls(name, indexes, features)

    def write(self, writer: Writer) -> None:
        writer.token("<NnetIo>", self.name)
        self.indexes.write(writer)
        writer.matrix(self.features)
        writer.token("</NnetIo>")


class ExampleOutput(NamedTuple):
    """deriv_weights: float32 [frames * sequences], time-major as the indexes are."""

    name: str
    indexes: Indexes
    supervision: Supervision
    deriv_weights: np.ndarray | None

    @classmethod
    def from_supervision(
        cls,
        supervision: Supervision,
        deriv_weights: np.ndarray | None,
        frame_subsampling_factor: int,
        name: str = "output",
    ) -> "ExampleOutput":
        """The output whose first frame lies at time 0."""
        times = range(0, supervision.frames_per_sequence * frame_subsampling_factor, frame_subsampling_factor)
        indexes = Indexes(times, supervision.num_sequences, time_major=supervision.num_sequences > 1)
        return cls(name, indexes, supervision, deriv_weights)

    @classmethod
    def read(cls, reader: Reader) -> "ExampleOutput":
        reader.expect("<NnetChainSup>")
        name, indexes, supervision = reader.token(), Indexes.read(reader), Supervision.read(reader)
        shape = len(indexes.times), indexes.num_sequences
        in_order = indexes.time_major or 1 in shape
        if shape != (supervision.frames_per_sequence, supervision.num_sequences) or not in_order:
            raise reader.error(f"the indexes of the output {name} do not fit its supervision; it is damaged")
        weights = _read_deriv_weights(reader)
        if len(weights) not in (0, indexes.num_rows):
            raise reader.error(f"the output {name} has {indexes.num_rows} frames but {len(weights)} weights")
        reader.expect("</NnetChainSup>")
        return cls(name, indexes, supervision, weights if len(weights) else None)

    def write(self, writer: Writer) -> None:
        writer.token("<NnetChainSup>", self.name)
        self.indexes.write(writer)
        self.supervision.write(writer)
        weights = np.asarray(() if self.deriv_weights is None else self.deriv_weights, np.float32)
        if writer.binary:
            writer.token("<DW2>", "FV")
            writer.int32(len(weights))
            writer.raw(weights.tobytes())
        else:
            writer.token("<DW2>")
            writer.vector(weights)
        writer.token("</NnetChainSup>")


def _read_deriv_weights(reader: Reader) -> np.ndarray:
    if reader.accept_bytes(b"<DW2> FV "):  # Reader.vector would cost as much as the rest of the example
        return reader.array(np.float32, reader.count("weights"))
    if reader.accept("<DW2>"):
        return reader.vector()
    if not reader.accept("<DW>"):
        return np.zeros(0, np.float32)
    if not reader.binary:
        return reader.vector()
    count = int.from_bytes(reader.raw(5)[1:], "little")
    return reader.array(np.uint8, count) * np.float32(1 / 255)


class ChainExample(NamedTuple):
    inputs: tuple[ExampleInput, ...]
    outputs: tuple[ExampleOutput, ...]

    @property
    def supervision(self) -> Supervision:
        """Of the first output; only multilingual examples have others."""
        return self.outputs[0].supervision

    @property
    def deriv_weights(self) -> np.ndarray | None:
        return self.outputs[0].deriv_weights

    @property
    def indexes(self) -> list[Indexes]:
        """Of each input and output."""
        return [part.indexes for part in self.inputs] + [part.indexes for part in self.outputs]

    def with_supervision(self, supervision: Supervision) -> "ChainExample":
        return self._replace(outputs=(self.outputs[0]._replace(supervision=supervision), *self.outputs[1:]))

    def shifted(self, frames: int) -> "ChainExample":
        """Inputs move by `frames`, and outputs by the nearest multiple of their spacing."""
        inputs, outputs = [], []
        for name, indexes, features in self.inputs:
            inputs.append(
                ExampleInput(name, indexes if name == IVECTOR else indexes.shifted(frames), features)
            )
        for output in self.outputs:
            step = output.indexes.times.step
            rounded = step * ((2 * frames + step) // (2 * step))
            outputs.append(output._replace(indexes=output.indexes.shifted(rounded)) if rounded else output)
        return ChainExample(tuple(inputs), tuple(outputs))

    @classmethod
    def read(cls, reader: Reader) -> "ChainExample":
        reader.expect("<Nnet3ChainEg>", "<NumInputs>")
        inputs = [ExampleInput.read(reader) for _ in range(reader.count("inputs", MAX_PARTS))]
        reader.expect("<NumOutputs>")
        outputs = [ExampleOutput.read(reader) for _ in range(reader.count("outputs", MAX_PARTS))]
        reader.expect("</Nnet3ChainEg>")
        if not inputs or not outputs:
            raise reader.error("an example needs at least one input and one output")
        return cls(tuple(inputs), tuple(outputs))

    def write(self, writer: Writer) -> None:
        writer.token("<Nnet3ChainEg>")
        for token, parts in (("<NumInputs>", self.inputs), ("<NumOutputs>", self.outputs)):
            writer.token(token)
            writer.int32(len(parts))
            writer.newline()
            for part in parts:
                part.write(writer)
                writer.newline()
        writer.token("</Nnet3ChainEg>")


CHAIN_EXAMPLE = Holder(ChainExample.read, ChainExample.write)


def read_chain_examples(rspecifier: str) -> Generator[tuple[str, ChainExample], None, None]:
    """The keys and examples of a Kaldi table such as `ark:cegs.1.ark`, merged or not. Keys may repeat."""
    return read_table(rspecifier, CHAIN_EXAMPLE, allow_duplicates=True)
