"""OpenFst's own minimizer, with which `chain-make-den-fst` gives Kaldi's graph state for state.

It merges only states whose arcs it stores in the same order, so ours leaves a tenth fewer. The paths are
the same, but the normalization FST then adds where Kaldi's takes the larger, and the logged objective moves.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from chain.errors import ChainError
from chain.fst.fst_ops import checked_costs
from chain.io.fst import Fst, read_fst, write_fst

# In a process of its own, since kaldifst and vosk cannot share one.
_PROGRAM = """
import sys, kaldifst
fst = kaldifst.StdVectorFst(kaldifst.StdFst.read(sys.argv[1]))
kaldifst.minimize_encoded(fst, float(sys.argv[2]))
sys.exit(not kaldifst.StdConstFst(fst).write(sys.argv[1]))
"""


def minimize_encoded(fst: Fst, delta: float) -> Fst:
    with tempfile.TemporaryDirectory() as folder:
        write_fst(path := Path(folder, "graph.fst"), checked_costs(fst), "const")
        done = subprocess.run([sys.executable, "-P", "-c", _PROGRAM, path, str(delta)], capture_output=True)
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ChainError(
                f"{path}: kaldifst failed ({said}); install it again, and check TMPDIR's free space"
            )
        return read_fst(path)
