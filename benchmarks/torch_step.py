"""A whole step of the PyTorch recipe, with this checkout and with another. Needs PyTorch.

    python -m benchmarks.torch_step data/train data/lang OTHER_CHECKOUT

Each checkout prepares its graphs and runs its egs/an4/local/train_encoder.py in a process of its own. They
take epochs in turn, so that a busy host slows both alike. The exit status is 1 if ours is over 5% slower.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.corpus import importing_from

EPOCHS, BUDGET = 9, 1.05
_WORKER = """
import contextlib, sys, time
import chain, train_encoder as recipe
data, lang, exp, use_gpu = sys.argv[1:]
device = recipe.choose_device(use_gpu)
settings = dict(flat_start_only=True, cmvn="speaker", speed_perturb=False, use_gpu="no")
chain.train(data, lang, exp, prepare_only=True, **settings)
dataset = recipe.ChainDataset(data, lang, exp, max_frames=recipe.FRAMES_PER_STEP, perturb=True)
batches = recipe.load_batches(dataset, device)
model = recipe.Encoder(dataset.feature_dim, dataset.den_graph.num_pdfs).to(device)
criterion = recipe.ChainLoss(dataset.den_graph, recipe.OBJECTIVE)
for _ in sys.stdin:
    start = time.perf_counter()
    with contextlib.redirect_stdout(None):
        recipe.train(model, criterion, batches, 1, 0)
    print(1000 * (time.perf_counter() - start) / len(batches), flush=True)
"""


def _epoch_ms(worker: subprocess.Popen[str]) -> float:
    assert worker.stdin and worker.stdout
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline() or sys.exit("the recipe failed"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("data_dir", "lang_dir", "other_checkout"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--use-gpu", choices=["yes", "no"], default="yes")
    args = parser.parse_args()
    if not (args.other_checkout / "egs/an4/local/train_encoder.py").exists():
        parser.error(f"{args.other_checkout} is not a checkout of this project")
    with ExitStack() as stack:
        workers = []
        for root in Path(__file__).parents[1], args.other_checkout:
            exp = stack.enter_context(tempfile.TemporaryDirectory())
            words = [sys.executable, "-P", "-c", _WORKER, args.data_dir, args.lang_dir, exp, args.use_gpu]
            env = importing_from(root, root / "egs/an4/local")
            worker = subprocess.Popen(
                words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
            )
            workers.append(stack.enter_context(worker))
        _, *times = ([_epoch_ms(worker) for worker in workers] for _ in range(1 + EPOCHS))
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    ratio = statistics.median(a / b for a, b in times)
    print(f"A step takes {ours:.2f} ms here and {theirs:.2f} ms in {args.other_checkout}: {ratio:.1%}")
    return int(ratio > BUDGET)


if __name__ == "__main__":
    sys.exit(main())
