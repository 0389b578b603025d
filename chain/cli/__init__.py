"""One module a command: parse, call one library function, report."""

import os

# We divide work among threads ourselves. OpenBLAS's would only spin, on every core, while a command starts.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
