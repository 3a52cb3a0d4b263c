import pytest
from support.device import kernels_device


@pytest.fixture
def device():
    with kernels_device() as chosen:
        yield chosen
