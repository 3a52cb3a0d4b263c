"""The device for the CUDA kernels' tests: a GPU, or else the same source compiled for the CPU."""

import functools
import hashlib
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import torch

import logitkit as lk
from logitkit.kernels import _arrays

ROOT = Path(__file__).parents[2]
HAS_GPU = torch.cuda.is_available()


@functools.cache
def emulator():
    csrc, headers = ROOT / "csrc", ROOT / "tests" / "gpu" / "emulator"
    files = sorted(path for top in (csrc, headers) for path in top.rglob("*") if path.is_file())
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
    library = ROOT / "build" / "emulator" / f"{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        # Fortified longjmp refuses to jump between stacks.
        flags = "-O2 -g -fPIC -shared -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE"
        subprocess.run(
            [
                *("cc", *flags.split(), "-o", partial),
                *(f"-I{folder}" for folder in (csrc, csrc / "include", headers)),
                *(csrc / "cuda" / "host").glob("*.c"),
                *("-x", "c++", csrc / "cuda" / "launch.cu", "-x", "none"),
                *(lk.get_library(), "-lstdc++", "-lm", "-pthread"),
            ],
            check=True,
        )
        partial.rename(library)
    return library


@contextmanager
def kernels_device():
    """Under the emulator, every torch tensor counts as a device array meanwhile."""
    if not HAS_GPU:
        _arrays.use_backend(emulator())
    try:
        yield torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
    finally:
        _arrays.set_launch_shape()
        if not HAS_GPU:
            _arrays.use_backend(None)


def capturing():
    if HAS_GPU:
        return torch.cuda.graph(torch.cuda.CUDAGraph())
    return mock.patch.dict(os.environ, LOGITKIT_EMULATE_CAPTURE="1")


def put(array):
    """A copy on the device."""
    array = np.array(array)
    if array.dtype == ml_dtypes.bfloat16:
        return put(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array).to("cuda" if HAS_GPU else "cpu")
