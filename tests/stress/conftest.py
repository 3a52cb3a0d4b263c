import json
import sys
from pathlib import Path

import pytest


@pytest.fixture
def restless():
    """Threads take turns as often as they can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture(scope="session")
def script(python):
    """Runs a program of this folder in its own process, and returns the JSON that it prints."""

    def run(name, *arguments):
        path = Path(__file__).with_name(name)
        result = python(path, *arguments, OPENBLAS_NUM_THREADS=1, PYTHONPATH=path.parents[1])
        assert result.returncode == 0, result.stderr.decode()
        return json.loads(result.stdout)

    return run
