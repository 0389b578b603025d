"""Building the runtime and the kernels with g++, cached on disk by content."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "cudamatrix-emulator"
COMPILER = ["g++", "-std=c++17", "-w", "-x", "c++", f"-I{HERE}"]
KERNEL_FLAGS = [
    *("-O1", "-fno-strict-aliasing", "-fno-math-errno", "-fno-exceptions", "-fno-gnu-unique"),
    *("-fvisibility=hidden", "-fsanitize=alignment", "-fno-sanitize-recover", "-nodefaultlibs", "-lm", "-lc"),
]
# What the shim's macros leave of a kernel's heading.
HEADING = re.compile(r"__attribute__\(\(kernel\)\)([^;{]*?)(?<!\w)(?!__attribute__)(\w+)\s*\((?!\()")
BOUND = re.compile(r"__attribute__\(\(bound\[\[(.*?)\]\]\)\)", re.DOTALL)


@functools.cache
def runtime():
    """Named as the driver is, so that the loader answers a later request for the driver with it."""
    flags = ["-O2", "-fcf-protection=none", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"]
    return _library((HERE / "runtime.cpp").read_text(), lambda source: source, flags, ctypes.RTLD_GLOBAL)


def module(source):
    """A library with an `emulator::Entry` named `entry_NAME` for each kernel."""
    return _library(source, _with_entries, KERNEL_FLAGS, ctypes.RTLD_LOCAL)


def _with_entries(source):
    text = _compile(["-E", "-include", "shim.h"], source)
    entries = []
    for start in re.finditer(r"__attribute__\(\(kernel\)\)", text):
        heading = re.sub(r"\n#.*", "", text[start.start() : text.index("{", start.end())])
        bound = BOUND.search(heading)
        name = HEADING.match(BOUND.sub("", heading))[2]
        entry = f"entry_{name} = emulator::entry<{name}>({bound[1] if bound else 1024})"
        entries.append(f'extern "C" {{ __attribute__((visibility("default"))) auto {entry}; }}\n')
    return BOUND.sub("", text) + "".join(entries)


def _library(source, prepare, flags, mode):
    headers = [path.read_text() for path in (*sorted(HERE.glob("*.h")), Path(__file__))]
    path = CACHE / f"{hashlib.sha256(repr((source, headers)).encode()).hexdigest()[:32]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.urandom(8).hex()}")
        _compile(["-shared", "-fPIC", "-o", partial, *flags], prepare(source))
        partial.rename(path)
    return ctypes.CDLL(str(path), mode)


def _compile(flags, source):
    result = subprocess.run([*COMPILER, "-", *flags], input=source, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"g++ failed:\n{result.stderr[:4000]}")
    return result.stdout
