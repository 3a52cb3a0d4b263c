"""What would make the start slow is not imported."""

import importlib.metadata
import sys

import pytest

PROGRAM = """
import atexit, sys, numpy
known = set(sys.modules)
atexit.register(lambda: print(*set(sys.modules) - known, file=sys.stderr))
import logitkit
if sys.argv[1:]:
    import logitkit.__main__
"""


def imported(python, *arguments):
    result = python("-c", PROGRAM, *arguments)
    assert result.returncode == 0
    return {name for name in result.stderr.decode().split() if "cython" not in name}


def test_the_package_imports_its_binding_alone(python):
    own = {name for name in imported(python) if name.split(".")[0] not in sys.stdlib_module_names}
    binding = "arrays attention call chain dlpack launch ops results rows settings slots"
    kernels = {"logitkit.kernels", "logitkit.kernels.errors"}
    kernels |= {f"logitkit.kernels._{name}" for name in binding.split()}
    assert own == {"lazy_loader", "logitkit", "logitkit.checks", *kernels}


@pytest.mark.parametrize("command", ["", "generate", "score", "gate", "serve"])
def test_help_imports_no_model_library(python, command):
    packages = {name.split(".")[0] for name in imported(python, *command.split(), "--help")}
    assert packages - sys.stdlib_module_names - {"numpy"} == {"lazy_loader", "logitkit"}


def test_the_version_is_the_installed_one(python):
    wanted = f"logitkit {importlib.metadata.version('logitkit')}"
    assert python("-m", "logitkit", "--version").stdout.decode().strip() == wanted
