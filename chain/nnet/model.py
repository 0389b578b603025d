"""Model files. A `.raw` file is a network alone; a `.mdl` file is

<TransitionModel> ... </TransitionModel> <Nnet3> ... </Nnet3> <LeftContext> l <RightContext> r <Priors> vector
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from chain.hmm.transition_model import TransitionModel
from chain.io.stream import Reader, Writer, read_object, write_object
from chain.nnet.components.base import VECTOR, empty_vector
from chain.nnet.nnet import Nnet


@dataclass(eq=False)
class AcousticModel:
    """priors: float32 (pdfs,), by which Kaldi's decoders divide; empty in chain models."""

    transition_model: TransitionModel
    nnet: Nnet
    priors: np.ndarray = field(default_factory=empty_vector)

    @classmethod
    def read(cls, reader: Reader) -> AcousticModel:
        if reader.peek_token() == "<Nnet3>":
            raise reader.error("this is a raw network; a model with transitions (.mdl) is needed")
        transition_model, nnet = TransitionModel.read(reader), Nnet.read(reader)
        for token in ("<LeftContext>", "<RightContext>"):
            reader.expect(token)
            reader.int32()
        reader.expect("<Priors>")
        return cls(transition_model, nnet, VECTOR.read(reader))

    def write(self, writer: Writer) -> None:
        self.transition_model.write(writer)
        self.nnet.write(writer)
        for token, frames in zip(("<LeftContext>", "<RightContext>"), self.nnet.context(), strict=True):
            writer.token(token)
            writer.int32(frames)
        writer.token("<Priors>")
        VECTOR.write(writer, self.priors)


def read_model(name: str | Path) -> AcousticModel:
    return read_object(name, AcousticModel.read)


def read_nnet(name: str | Path) -> Nnet:
    """The network of a `.raw` or a `.mdl` file."""
    return read_object(name, _read_either)


def write_model(name: str | Path, model: AcousticModel | Nnet, *, binary: bool = True) -> None:
    write_object(name, model.write, binary=binary)


def _read_either(reader: Reader) -> Nnet:
    return (
        AcousticModel.read(reader).nnet if reader.peek_token() == "<TransitionModel>" else Nnet.read(reader)
    )
