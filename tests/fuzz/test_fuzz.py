import os
import re
import subprocess
import sys
from pathlib import Path


def test_mutated_files_give_a_result_or_our_error(command_env, tmp_path):
    path = os.pathsep.join([str(Path(__file__).parent.parent), command_env["PYTHONPATH"]])
    words = [sys.executable, "-m", "fuzz", "--inputs=3300", f"--keep={tmp_path}"]
    result = subprocess.run(words, env=command_env | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    counts = re.findall(r"(\d+) read, (\d+) refused", result.stdout)
    assert counts and all(int(read) and int(refused) for read, refused in counts), result.stdout
