import pytest
import torch


@pytest.fixture(autouse=True)
def two_threads():
    """`make test` gives each process one, and the kernels must also be right when they split their work."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, 2))
    yield
    torch.set_num_threads(before)
