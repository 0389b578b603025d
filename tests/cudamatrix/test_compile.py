"""Every kernel in the repository compiles with CuPy's NVRTC, for old and new cards and both float types."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from cudamatrix.kernel import kernel_source, nvrtc_options

ROOT = Path(__file__).parents[2]
ADDED_BY_CUPY = "-ftz=true", "--device-as-default-execution-space"
SOURCES = sorted(path for package in ("chain", "cudamatrix") for path in (ROOT / package).rglob("*.cu"))


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_kernel_compiles(path):
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc", reason="needs CuPy", exc_type=ImportError)
    oldest = min(arch for arch in nvrtc.getSupportedArchs() if arch >= 70)
    types = re.findall(r"#ifndef (\w+)\n#define \1 float\b", kernel_source(path))
    variants = [(oldest, {}), (90, {}), *([(90, dict.fromkeys(types, "bf16"))] if types else [])]
    is_for_hopper = '#include "boxes.cuh"' in path.read_text()
    for architecture, defines in variants[is_for_hopper:]:
        source = kernel_source(path, **defines)
        program = nvrtc.createProgram(source, path.name, [], [])
        try:
            nvrtc.compileProgram(
                program, [*nvrtc_options(source), *ADDED_BY_CUPY, f"-arch=sm_{architecture}"]
            )
        except nvrtc.NVRTCError:
            pytest.fail(f"sm_{architecture}:\n{nvrtc.getProgramLog(program)}", pytrace=False)
        assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
        nvrtc.destroyProgram(program)


def test_the_cpu_back_end_imports_no_cupy():
    script = (
        "import sys, cudamatrix; [getattr(cudamatrix, name) for name in cudamatrix.__all__];"
        "m = cudamatrix.CuMatrix.zeros(cudamatrix.select_device('no'), 2, 2); m.add_mat_mat(1, m, m, 0);"
        "sys.exit('cupy' in sys.modules or 'numba' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
