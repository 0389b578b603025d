"""Feed mutations of valid files to our parsers. Each must give a result or a one-line ChainError.

    PYTHONPATH=tests python -m fuzz --inputs 100000 [--seed 0] [--only examples model] [--keep FOLDER]

An input gets 10 s of processor time, and the process 2 GB of address space. Any other exception, a numerical
warning and either limit count as a failure. The first input for each place that fails is saved in FOLDER. If
the interpreter itself dies, the file `input` there is the cause.
"""

import argparse
import faulthandler
import logging
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each of its threads reserves address space

from fuzz.mutations import mutate
from fuzz.targets import make_targets

from chain.errors import ChainError

MEMORY_BYTES, CPU_SECONDS, BLOCKED_SECONDS = 2 * 10**9, 10, 600


class TooSlow(BaseException):
    pass


def too_slow(*_):
    raise TooSlow(f"over {CPU_SECONDS} s")


def attempt(target, path):
    """ "read", "refused", or what went wrong and where."""
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        target.use(path)
    except ChainError as error:
        is_a_line = "\n" not in str(error)
        return "refused" if is_a_line else f"not one line at {place(error)}: {str(error)[:80]!r}"
    except (Exception, TooSlow) as error:
        return f"{type(error).__name__} at {place(error)}: {str(error)[:80]!r}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "read"


def place(error):
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([frame for frame in frames if f"{os.sep}chain{os.sep}" in frame.filename] or frames)[-1]
    return f"{Path(frame.filename).name}:{frame.lineno}"


def fuzz(name, target, count, seed):
    """Returns the number of failures."""
    path, outcomes, slowest = Path("input"), Counter(), 0.0
    for data in target.seeds:
        path.write_bytes(data)
        target.use(path)
    rng = random.Random(f"{seed} {name}")
    while (number := outcomes.total()) < count:
        data = mutate(rng.choice(target.seeds), rng)
        if target.names_files and b"|" in data:
            continue
        path.write_bytes(data)
        faulthandler.dump_traceback_later(BLOCKED_SECONDS, exit=True)
        start = time.process_time()
        outcome = attempt(target, path)
        slowest = max(slowest, time.process_time() - start)
        kind = outcome.partition(": ")[0]
        if kind not in ("read", "refused", *outcomes):
            print(f"FAILED {path.rename(f'{name}-{seed}-{number}').resolve()}: {outcome}", flush=True)
        outcomes[kind] += 1
    failed = count - outcomes["read"] - outcomes["refused"]
    counts = f"{outcomes['read']} read, {outcomes['refused']} refused, {failed} failed"
    print(f"{name}: {counts}; slowest {slowest:.2f} s", flush=True)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--inputs", type=int, default=100_000, help="shared evenly among the targets")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", metavar="TARGET")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    folder = args.keep or Path(tempfile.mkdtemp(prefix="fuzz-"))
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a mutated name may be "-"
    targets = make_targets(Path())
    names = args.only or list(targets)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, too_slow)
    faulthandler.enable()
    logging.disable()
    warnings.simplefilter("error", RuntimeWarning)
    each = -(-args.inputs // len(names))
    failed = sum(fuzz(name, targets[name], each, args.seed) for name in names)
    print(f"{each * len(names)} inputs, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
