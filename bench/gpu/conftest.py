import pytest
from support.device import HAS_GPU, kernels_device

# The emulator has no graphs to replay.
collect_ignore = [] if HAS_GPU else ["test_kernels.py", "test_serving.py"]


@pytest.fixture
def device():
    with kernels_device() as chosen:
        yield chosen
