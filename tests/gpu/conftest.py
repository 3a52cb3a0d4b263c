import pytest
from support.device import HAS_GPU, kernels_device

# The emulator has no streams, graphs or CuPy.
collect_ignore = [] if HAS_GPU else ["test_hardware.py"]


@pytest.fixture
def device():
    with kernels_device() as chosen:
        yield chosen
