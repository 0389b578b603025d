"""The parameters of an online i-vector extractor, and Kaldi's files for them."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chain.errors import DataError
from chain.feat.cmvn import OnlineCmvnOptions, read_cmvn_stats
from chain.feat.ivector_ubm import Ubm
from chain.io.conf import read_conf, write_conf
from chain.io.stream import Reader, Writer, read_object, write_object
from chain.io.text import write_lines
from chain.options import option

MAX_DIM, MAX_GAUSSIANS = 1000, 1 << 14

_MODEL_FILES = ("final.ie", "final.dubm", "final.mat", "global_cmvn.stats")
_NORMALISED_MARKER = "online_cmvn_iextractor"


@dataclass(frozen=True)
class SpliceOptions:
    left_context: int = option(4, "Frames spliced before the present one", minimum=0, maximum=100)
    right_context: int = option(4, "Frames spliced after it", minimum=0, maximum=100)

    @property
    def width(self) -> int:
        return self.left_context + 1 + self.right_context

    def pad(self, features: np.ndarray) -> np.ndarray:
        """A whole utterance with its first and last frames repeated as context."""
        return np.pad(features, ((self.left_context, self.right_context), (0, 0)), mode="edge")

    def windows(self, padded: np.ndarray) -> np.ndarray:
        """A view, (frames, width * dim), of the frames that have their context."""
        dim = padded.shape[1]
        return np.lib.stride_tricks.sliding_window_view(padded.ravel(), self.width * dim)[::dim]


def project(spliced: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """Apply a linear transform, or an affine one whose last column is the offset."""
    size = spliced.shape[1]
    return np.ascontiguousarray(spliced) @ transform[:, :size].T + transform[:, size:].sum(axis=1)


@dataclass(frozen=True, eq=False)
class IvectorModel:
    """In the notation of `chain.feat.ivector`, `projections` are M, (Gaussians, features, dim), and
    `precisions` are P, (Gaussians, features, features). `transform` is the LDA or PCA matrix.
    """

    splice: SpliceOptions
    cmvn: OnlineCmvnOptions
    global_stats: np.ndarray
    transform: np.ndarray
    ubm: Ubm
    projections: np.ndarray
    precisions: np.ndarray
    prior_offset: float
    models_normalised_features: bool = False

    @classmethod
    def read(cls, folder: Path) -> "IvectorModel":
        """From Vosk's ivector/, or from what Kaldi's train_ivector_extractor.sh leaves."""
        splice_conf = _first(folder, "splice.conf", "splice_opts")
        cmvn_conf = folder / "online_cmvn.conf"
        needed = [*(folder / name for name in _MODEL_FILES), splice_conf, cmvn_conf]
        if missing := [path.name for path in needed if not path.is_file()]:
            raise DataError(
                f"{folder}: the i-vector extractor lacks {', '.join(missing)}; copy its whole folder"
            )
        model = cls(
            read_conf(splice_conf, SpliceOptions()),
            OnlineCmvnOptions.read(cmvn_conf),
            read_cmvn_stats(folder / "global_cmvn.stats"),
            read_object(folder / "final.mat", Reader.matrix),
            read_object(folder / "final.dubm", Ubm.read),
            *read_object(folder / "final.ie", _read_model),
            (folder / _NORMALISED_MARKER).exists(),
        )
        if not (
            model.transform.shape[1] - model.feature_dim * model.splice.width in (0, 1)
            and model.projections.shape[:2] == model.ubm.inverse_variances.shape
            and model.projections.shape[1] == len(model.transform)
        ):
            raise DataError(
                f"{folder}: the sizes in its files do not agree; take them all from one extractor"
            )
        return model

    def write(self, folder: Path) -> None:
        """With the names that Vosk reads."""
        folder.mkdir(parents=True, exist_ok=True)
        write_conf(folder / "splice.conf", self.splice)
        write_conf(folder / "online_cmvn.conf", self.cmvn)
        if self.models_normalised_features:
            write_lines(folder / _NORMALISED_MARKER, [])
        else:
            (folder / _NORMALISED_MARKER).unlink(missing_ok=True)
        write_object(folder / "global_cmvn.stats", lambda out: out.matrix(self.global_stats, np.float64))
        write_object(folder / "final.mat", lambda out: out.matrix(self.transform))
        write_object(folder / "final.dubm", self.ubm.write)
        write_object(folder / "final.ie", self._write_model)

    @property
    def feature_dim(self) -> int:
        return self.global_stats.shape[1] - 1

    @property
    def dim(self) -> int:
        return self.projections.shape[2]

    @functools.cached_property
    def terms(self) -> tuple[np.ndarray, ...]:
        """For each Gaussian, in float32: its mean under the prior, P M, and the lower triangle of M' P M."""
        weighted = self.precisions @ self.projections
        rows, columns = np.tril_indices(self.dim)
        squares = (self.projections.swapaxes(1, 2) @ weighted)[:, rows, columns]
        means = self.prior_offset * self.projections[:, :, 0]
        return tuple(np.ascontiguousarray(term, np.float32) for term in (means, weighted, squares))

    def _write_model(self, writer: Writer) -> None:
        writer.token("<IvectorExtractor>", "<w>")
        writer.matrix(np.zeros((0, 0)), np.float64)
        writer.token("<w_vec>")
        writer.vector(self.ubm.weights.astype(np.float32), np.float64)
        writer.token("<M>")
        writer.int32(len(self.projections))
        for matrix in self.projections:
            writer.matrix(matrix, np.float64)
        writer.token("<SigmaInv>")
        triangle = np.tril_indices(self.precisions.shape[1])
        for matrix in self.precisions:
            writer.token("DP")
            writer.int32(len(matrix))
            writer.raw(matrix[triangle].tobytes())
        writer.token("<IvectorOffset>")
        writer.float64(self.prior_offset)
        writer.token("</IvectorExtractor>")


def _first(folder: Path, *names: str) -> Path:
    return next((folder / name for name in names if (folder / name).exists()), folder / names[0])


def _read_model(reader: Reader) -> tuple[np.ndarray, np.ndarray, float]:
    """final.ie: M, P and the prior's offset."""
    reader.expect("<IvectorExtractor>", "<w>")
    if reader.matrix().size:
        raise reader.error("its weights depend on the i-vector, so it cannot give online i-vectors")
    reader.expect("<w_vec>")
    reader.vector()
    reader.expect("<M>")
    projections = [reader.matrix(np.float64) for _ in range(reader.count("Gaussians", MAX_GAUSSIANS))]
    shapes = {matrix.shape for matrix in projections}
    if len(shapes) != 1 or not all(0 < size <= MAX_DIM for size in projections[0].shape):
        raise reader.error(f"its projections must all have one shape, of at most {MAX_DIM} by {MAX_DIM}")
    reader.expect("<SigmaInv>")
    precisions = [_read_symmetric(reader, len(projections[0])) for _ in projections]
    reader.expect("<IvectorOffset>")
    offset = reader.float64()
    reader.expect("</IvectorExtractor>")
    if not (np.isfinite(offset) and all(np.isfinite(values).all() for values in projections + precisions)):
        raise reader.error("it holds values that are NaN or infinite")
    return np.stack(projections), np.stack(precisions), offset


def _read_symmetric(reader: Reader, size: int) -> np.ndarray:
    """A symmetric matrix, which Kaldi stores as the rows of its lower triangle."""
    rows, columns = np.tril_indices(size)
    if reader.binary:
        reader.expect("DP")
        values = reader.array(np.float64, len(rows)) if reader.int32() == size else np.zeros(0)
    else:
        values = reader.vector(np.float64)
    if len(values) != len(rows):
        raise reader.error(f"expected a symmetric matrix of size {size}")
    matrix = np.empty((size, size))
    matrix[rows, columns] = matrix[columns, rows] = values
    return matrix
