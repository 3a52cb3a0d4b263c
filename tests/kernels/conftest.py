import numpy as np
import pytest

from logitkit import kernels


@pytest.fixture(autouse=True)
def quiet_overflow():
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(params=kernels.supported_isas())
def isa(request):
    chosen = kernels.isa()
    kernels.set_isa(request.param)
    yield request.param
    kernels.set_isa(chosen)
