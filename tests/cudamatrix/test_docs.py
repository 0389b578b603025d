import re
from pathlib import Path

import cudamatrix

PAGE = Path(__file__).parents[2] / "docs" / "cudamatrix.md"


def test_the_examples_run_and_cover_every_public_name(device, monkeypatch):
    monkeypatch.setattr(cudamatrix, "select_device", lambda use_gpu: device)
    code = "".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL))
    exec(code, {})
    assert [name for name in cudamatrix.__all__ if f"{name}(" not in code] == []
