import pytest

from chain.trainer import ranks


@pytest.mark.parametrize(
    ("names", "has_terminal", "expected"),
    [
        ("SLURM_PTY_PORT SLURM_STEP_NUM_TASKS PMI_SIZE", True, None),
        ("SLURM_PTY_PORT SLURM_STEP_NUM_TASKS", False, "SLURM_STEP_NUM_TASKS"),
        ("SLURM_PTY_PORT SLURM_STEP_NUM_TASKS OMPI_COMM_WORLD_SIZE", True, "OMPI_COMM_WORLD_SIZE"),
        ("SLURM_PTY_PORT SLURM_STEP_NUM_TASKS PMI_SIZE MPI_LOCALNRANKS", True, "PMI_SIZE"),
        ("SLURM_STEP_NUM_TASKS", True, "SLURM_STEP_NUM_TASKS"),
    ],
)
def test_an_interactive_slurm_shell_is_no_launcher(monkeypatch, names, has_terminal, expected):
    monkeypatch.setattr(ranks, "_has_terminal", lambda: has_terminal)
    for name in names.split():
        monkeypatch.setenv(name, "8")
    assert ranks._size_variable() == expected
