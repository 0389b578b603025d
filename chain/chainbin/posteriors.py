"""Posteriors of the pdfs in the denominator graph, for whole utterances."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from chain.chainbin.inputs import load
from chain.data.data_dir import Utterance
from chain.data.features import NetworkInput
from chain.decode.outputs import OutputComputer
from chain.errors import DataError, OptionError
from chain.io.holders import MATRIX, TOKEN, VECTOR
from chain.io.stream import Reader, read_object
from chain.io.table import RandomAccessTable, TableWriter, read_table
from chain.nnet.device_nnet import PRECISION_HELP, Precision
from chain.nnet.nnet import Nnet
from chain.objective.den_graph import DenominatorGraph
from chain.objective.denominator import DenominatorComputation
from chain.objective.options import ChainTrainingOptions
from chain.options import UseGpu, option
from cudamatrix.device import Device

logger = logging.getLogger(__name__)

MAX_IVECTOR_SHORTFALL = 50  # frames at the end of an utterance that may lack an online i-vector


@dataclass(frozen=True)
class PosteriorOptions:
    use_gpu: UseGpu = option("yes", "Whether to use a GPU")
    precision: Precision = option("auto", PRECISION_HELP)
    leaky_hmm_coefficient: float = option(0.1, "Smaller values give more confident posteriors")
    acoustic_scale: float = option(1.0, "Factor on the network's output")
    frame_subsampling_factor: int = option(1, "Input frames to an output frame; usually 3", minimum=1)
    frames_per_chunk: int = option(50, "Frames that share an online i-vector", minimum=1, maximum=100_000)
    transform_mat: str = option("", "A (phones, pdfs) matrix that maps the posteriors to phones")
    ivectors: str = option("", "Table of one i-vector for each utterance, or each speaker with --utt2spk")
    utt2spk: str = option("", "Table of the utterances' speakers, for --ivectors")
    online_ivectors: str = option("", "Table of a matrix of i-vectors for each utterance")
    online_ivector_period: int = option(0, "Frames between the rows of --online-ivectors", minimum=0)

    def __post_init__(self) -> None:
        if self.ivectors and self.online_ivectors:
            raise OptionError("give either --ivectors or --online-ivectors, not both")
        if self.online_ivectors and not self.online_ivector_period:
            raise OptionError("--online-ivectors needs --online-ivector-period, which is usually 10")


def write_posteriors(
    nnet_in: str, den_fst: str, features: str, posteriors_out: str, opts: PosteriorOptions
) -> int:
    """Write a (frames, pdfs or phones) matrix for each utterance, and return how many were written."""
    start, chain_opts = (
        time.monotonic(),
        ChainTrainingOptions(leaky_hmm_coefficient=opts.leaky_hmm_coefficient),
    )
    nnet, graph, device = load(nnet_in, den_fst, opts.use_gpu)
    transform = _read_transform(opts.transform_mat, graph.num_pdfs) if opts.transform_mat else None
    computer = OutputComputer(
        nnet, device, opts.frame_subsampling_factor, opts.frames_per_chunk, precision=opts.precision
    )
    inputs = _Inputs(nnet, features, opts)
    done, frames, log_prob = 0, 0, 0.0
    with TableWriter(posteriors_out, MATRIX) as writer:
        for item, scores in computer.compute(inputs):
            total, posteriors = _forward_backward(chain_opts, graph, device, opts.acoustic_scale * scores)
            writer.write(item.utterance.key, posteriors if transform is None else posteriors @ transform.T)
            done, frames, log_prob = done + 1, frames + len(scores), log_prob + total
    logger.info("Time taken %gs", time.monotonic() - start)
    logger.info("Done %d utterances, failed for %d", done, inputs.failed)
    if done:
        logger.info("Overall log-prob per (output) frame was %g over %d frames.", log_prob / frames, frames)
    return done


def _forward_backward(
    opts: ChainTrainingOptions, graph: DenominatorGraph, device: Device, scores: np.ndarray
) -> tuple[float, np.ndarray]:
    computation = DenominatorComputation(opts, graph, 1, device.array(scores))
    log_prob, posteriors = computation.forward(), device.zeros(scores.shape)
    computation.backward(1.0, posteriors)
    return float(log_prob), device.to_host(posteriors)


def _read_transform(name: str, num_pdfs: int) -> np.ndarray:
    transform = read_object(name, Reader.matrix)
    if transform.shape[1] != num_pdfs:
        raise DataError(f"{name} has {transform.shape[1]} columns, but the model has {num_pdfs} pdfs")
    return transform


class _Inputs:
    """Each utterance's features and i-vectors. Those that lack either are counted in `failed`."""

    def __init__(self, nnet: Nnet, features: str, opts: PosteriorOptions) -> None:
        self.failed = 0
        self._dims, self._features, self._opts = nnet.input_dims(), features, opts

    def __iter__(self) -> Iterator[NetworkInput]:
        opts = self._opts
        speakers = dict(read_table(opts.utt2spk, TOKEN)) if opts.ivectors and opts.utt2spk else None
        with ExitStack() as stack:
            table = None
            if name := opts.ivectors or opts.online_ivectors:
                table = stack.enter_context(RandomAccessTable(name, VECTOR if opts.ivectors else MATRIX))
            for key, features in read_table(self._features, MATRIX):
                speaker = key if speakers is None else speakers.get(key)
                ivectors = None if table is None or speaker is None else table.get(speaker)
                if len(features) and (table is None or (ivectors is not None and ivectors.size)):
                    yield self._checked(key, features, None if ivectors is None else np.atleast_2d(ivectors))
                else:
                    logger.warning("Utterance %s has no %s", key, "i-vector" if len(features) else "frames")
                    self.failed += 1

    def _checked(self, key: str, features: np.ndarray, ivectors: np.ndarray | None) -> NetworkInput:
        given = {"input": features} | ({} if ivectors is None else {"ivector": ivectors})
        if (dims := {name: values.shape[1] for name, values in given.items()}) != self._dims:
            raise DataError(f"utterance {key} gives the inputs {dims}, but the model takes {self._dims}")
        if not all(np.isfinite(values).all() for values in given.values()):
            raise DataError(f"utterance {key} has NaN or infinity in its features; compute them again")
        period = self._opts.online_ivector_period if self._opts.online_ivectors else len(features)
        if ivectors is not None and len(features) - len(ivectors) * period > MAX_IVECTOR_SHORTFALL:
            raise DataError(
                f"utterance {key} has {len(features)} frames but only {len(ivectors)} i-vectors; "
                f"is --online-ivector-period={period} right?"
            )
        return NetworkInput(Utterance(key, key), features, ivectors, period)
