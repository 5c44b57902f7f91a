import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Calibration makes many small calls, and threads that spin between them would starve the other test workers."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield
    torch.set_num_threads(count)
