"""The array libraries whose CUDA arrays the kernels take, and the kernels' own library."""

import ctypes
import importlib
import sys
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

INSTALL_COMMAND = "pip install . -Ccmake.define.LOGITKIT_CUDA=ON"


def load_backend(path: Path) -> int:
    """The address of the library's table of functions."""
    if not path.exists():
        raise ImportError(
            f"logitkit was built without its CUDA kernels: in a clone, run {INSTALL_COMMAND}"
        )
    table = ctypes.CDLL(str(path)).lk_cuda_backend
    table.restype = ctypes.c_void_p
    return int(table())


def array_on(device: Any) -> Any:
    """An array on a device of torch or CuPy; None for the CPU."""
    if device is None or (isinstance(device, str) and device == "cpu"):
        return None
    if (cupy := sys.modules.get("cupy")) and isinstance(device, cupy.cuda.Device):
        with device:
            return cupy.empty(1)
    torch = importlib.import_module("torch")
    try:
        if (place := torch.device(device)).type not in ("cpu", "cuda"):
            raise ValueError("logitkit runs on the CPU and on CUDA")
        return torch.empty(1, device=place)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:  # The first is torch's.
        raise ValueError(f"device {device!r} cannot be used: {error}") from None


class Torch:
    @staticmethod
    def empty(like: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        """A new array on the same device, and its address."""
        torch = sys.modules["torch"]
        array = torch.empty(shape, dtype=getattr(torch, dtype), device=like.device)
        return array, array.data_ptr()

    @staticmethod
    def stream(like: Any) -> int:
        cuda = sys.modules["torch"].cuda
        return int(cuda.current_stream(like.device).cuda_stream) if like.is_cuda else 0

    @staticmethod
    def to_cpu(array: Any) -> Any:
        """With its dtype, and so not always in NumPy."""
        return array.detach().cpu()

    @staticmethod
    def to_host(array: Any) -> NDArray[Any]:
        array = Torch.to_cpu(array)
        is_brain = array.dtype == sys.modules["torch"].bfloat16  # NumPy has none.
        result: NDArray[Any] = (array.float() if is_brain else array).numpy()
        return result


class CuPy:
    @staticmethod
    def empty(like: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        with like.device:
            array = sys.modules["cupy"].empty(shape, dtype)
        return array, array.data.ptr

    @staticmethod
    def stream(like: Any) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(like.device.id).ptr)

    @staticmethod
    def to_host(array: Any) -> NDArray[Any]:
        result: NDArray[Any] = array.get()
        return result

    to_cpu = to_host
