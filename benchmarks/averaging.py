"""The cost of one model average of the benchmark's 20M-parameter network, and the scaling that follows.

    mpirun -n 2 --bind-to none python -m benchmarks.averaging --step-ms=7.3

An average copies each rank's state to the host, exchanges it, and copies it back. The projection keeps the
copies' time, and takes the exchange to be a ring, in which each rank sends 2 (K - 1) / K of the state at the
rate measured here. It leaves out latency, slower links between machines and waiting for the slowest rank.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.case import median_ms
from benchmarks.graphs import Graphs, read_graph
from benchmarks.networks import NETWORKS
from chain.nnet.xconfig.network import nnet_from_xconfig
from chain.objective.options import ChainTrainingOptions
from chain.trainer.averaging import Averager
from chain.trainer.ranks import launched_ranks
from chain.trainer.step import StepOptions, Trainer
from cudamatrix.device import select_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--graphs", type=Path, metavar="DIR", help="as for python -m benchmarks")
    parser.add_argument(
        "--step-ms", type=float, required=True, help="a step's time, from python -m benchmarks"
    )
    parser.add_argument("--average-period", type=int, default=100)
    args = parser.parse_args()
    with launched_ranks() as ranks, tempfile.TemporaryDirectory() as scratch:
        if ranks.size == 1:
            parser.error("start two or more ranks, with mpirun")
        device, graphs = select_device("optional", index=ranks.gpu), Graphs(args.graphs, Path(scratch))
        graph = read_graph(graphs.path("large", "den.fst"))
        nnet = nnet_from_xconfig(NETWORKS["20M"].xconfig, variables={"num_targets": graph.num_pdfs})
        trainer = Trainer(nnet, graph, ChainTrainingOptions(xent_regularize=0.1), StepOptions(), device)
        whole = median_ms(device, Averager(trainer, ranks).average)
        state = {name: device.pinned(array.shape, array.dtype) for name, array in trainer.state().items()}
        copies = median_ms(device, lambda: trainer.restore(trainer.state(state)))
    if not ranks.is_first:
        return
    size = (
        f"{nnet.num_parameters():,} parameters, {sum(a.nbytes for a in state.values()) / 1e6:.0f} MB of state"
    )
    print(f"{size}, {ranks.size} ranks, {device.name}: {whole:.1f} ms, of which the copies take {copies:.1f}")
    work = args.average_period * args.step_ms
    for count in (8, 64):
        cost = copies + (whole - copies) * (1 - 1 / count) / (1 - 1 / ranks.size)
        print(f"Projection for {count} GPUs: {cost:.0f} ms, {count * work / (work + cost):.1f} times one GPU")


if __name__ == "__main__":
    main()
