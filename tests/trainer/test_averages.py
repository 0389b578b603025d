"""The two averages by value: over ranks, and over the last rounds."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from chain import ChainTrainingOptions
from chain.nnet.xconfig.network import nnet_from_xconfig
from chain.trainer.averaging import Averager
from chain.trainer.loop import TrainingLoop
from chain.trainer.progress import showing_progress
from chain.trainer.ranks import Ranks
from chain.trainer.schedule import Schedule
from chain.trainer.step import StepOptions, Trainer
from cudamatrix.device import CPU
from support.steps import free_graph, random_minibatch, trained_vector

NNET = nnet_from_xconfig("""
    input dim=8 name=input
    relu-batchnorm-layer name=first dim=16
    output-layer name=output include-log-softmax=false dim=5""")


def new_trainer():
    return Trainer(NNET, free_graph(5), ChainTrainingOptions(leaky_hmm_coefficient=0.1), StepOptions(), CPU)


def minibatch(seed):
    return random_minibatch(NNET, np.random.default_rng(seed))


class ThreadRanks(Ranks):
    def __init__(self, rank, posted, barrier):
        self.rank, self.size, self._posted, self._barrier = rank, len(posted), posted, barrier

    def gather(self, value):
        self._posted[self.rank] = value
        self._barrier.wait(10)
        values = list(self._posted)
        self._barrier.wait(10)
        return values

    def add_up(self, array):
        array[...] = sum(self.gather(array.copy()))

    def copy_first(self, array):
        array[...] = self.gather(array.copy())[0]


def test_ranks_take_the_mean_model_and_rank_0_keeps_the_totals():
    trainers, posted, barrier = [new_trainer() for _ in range(3)], [None] * 3, Barrier(3)
    for seed, trainer in enumerate(trainers):
        trainer.step(trainer.prepare(minibatch(seed)), 0.01)
    before = [trainer.state() for trainer in trainers]
    averagers = [
        Averager(trainer, ThreadRanks(rank, posted, barrier)) for rank, trainer in enumerate(trainers)
    ]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(Averager.average, averagers))
    for rank, trainer in enumerate(trainers):
        for name, actual in trainer.state().items():
            total = sum(state[name].astype(float) for state in before)
            if name in ("weights", "statistics"):
                assert np.abs(before[rank][name] - total / 3).max() > 1e-3
                assert_allclose(actual, total / 3, rtol=1e-6, atol=1e-7)
            else:
                assert_array_equal(
                    actual, total * (rank == 0) if name in ("totals", "counts") else before[0][name]
                )


def test_the_final_model_is_the_mean_of_the_last_rounds(tmp_path):
    schedule, minibatches = Schedule(100, 0.01, 0.005, 0, 0.45, 1), [minibatch(seed) for seed in range(100)]
    alone, ends = new_trainer(), []
    for step, each in enumerate(minibatches):
        alone.step(alone.prepare(each), schedule.learning_rate(step))
        if (step + 1) % schedule.round_steps == 0 and step + 1 >= 55:
            ends.append(trained_vector(alone.nnet()))
    assert len(ends) > 2 and np.abs(ends[-1] - np.mean(ends, 0)).max() > 1e-2

    source = SimpleNamespace(
        steps_per_epoch=100, epoch=lambda _, start=0, stride=1: iter(minibatches[start:]), validation=list
    )
    metrics = SimpleNamespace(rewind=lambda *_: None, write=lambda _: None)
    with showing_progress(shown=False) as progress:
        saving = tmp_path / "state", 1e9
        loop = TrainingLoop("training", new_trainer(), source, schedule, Ranks(), metrics, progress, *saving)
        assert_allclose(trained_vector(loop.run()), np.mean(ends, 0), atol=1e-6)
