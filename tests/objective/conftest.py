import pytest

from cudamatrix.device import CPU

# What each GPU path needs of the card's limits to be chosen.
LIMITS = {
    "one-sequence-blocks": {"num_multiprocessors": 10_000},
    "two-sequence-blocks": {"num_multiprocessors": 1},
    "48-kB-card": {"num_multiprocessors": 1, "shared_memory_per_block": 48 * 1024},
    "tiled": {"shared_memory_per_block": 0},
}


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in LIMITS)])
def back_end(request, monkeypatch):
    """A device, once for each way in which the denominator can run."""
    if request.param == "cpu":
        return CPU
    gpu = request.getfixturevalue("gpu")
    for limit, value in LIMITS[request.param].items():
        monkeypatch.setattr(gpu, limit, value)
    return gpu
