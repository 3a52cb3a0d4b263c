# Arrays that lie on a GPU.
cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, uint8_t, uintptr_t

from logitkit.kernels cimport _c as c
from logitkit.kernels cimport _cuda as cuda


cdef const cuda.lk_backend *backend = NULL
cdef object devices = None


def use_backend(path):
    """Load another build of the CUDA kernels; None goes back to the installed one."""
    global backend, devices
    import logitkit.kernels.devices as module
    devices, backend = module, NULL
    if path is not None:
        backend = <const cuda.lk_backend *><uintptr_t>devices.load_backend(path)


cdef int require_backend() except -1:
    if not backend:
        from pathlib import Path
        use_backend(Path(__file__).parent.parent / "lib" / "liblogitkit_cuda.so")
    return 0


def set_launch_shape(int team=0, bint split=False):
    """For tests: the thread blocks that read a row, and whether as on a GPU without clusters."""
    require_backend()
    backend.set_shape(team, split)


cdef object library_of(object value):
    """The library of an array that lies on a device; None for any other value."""
    if type(value) is ndarray:
        return None
    if torch_if_tensor(value) is not None:
        if not (value.is_cuda or (backend and backend.device_type == DL_CPU)):
            return None
        require_backend()
        return devices.Torch
    cupy = loaded_modules.get("cupy")
    if cupy is None or not isinstance(value, cupy.ndarray):
        return None
    require_backend()
    return devices.CuPy


def on_device(value):
    """Whether the CUDA kernels serve this array, or these Rows."""
    if type(value) is Rows:
        return (<Rows>value).library is not None
    return library_of(value) is not None


def to_host(array):
    """The array in NumPy. For one on a device, this waits for it."""
    library = library_of(array)
    return np.asarray(array) if library is None else library.to_host(array)


@cython.final
cdef class Placed:
    """`view` has a device array's address, shape and strides. Its items must never be read."""

    cdef cnp.ndarray view
    cdef int32_t device
    cdef uint8_t code, bits

    cdef c.lk_dtype float_type(self, str name, object array) except *:
        cdef c.lk_dtype dtype
        if float_type(self.code, self.bits, &dtype) < 0:
            raise TypeError(f"{name} on a GPU must hold floats, got {array.dtype}")
        return dtype


cdef Placed place(object array, str name):
    cdef Placed placed = Placed.__new__(Placed)
    cdef int flags
    # -1 asks for no wait between streams: the kernels run on the library's current one.
    capsule = export_capsule(array, -1 if torch_if_tensor(array) is None else None)
    cdef DLTensor *tensor = open_capsule(capsule, &flags)
    if tensor.device_type != backend.device_type and tensor.device_type != DL_MANAGED_CUDA:
        raise TypeError(f"{name} must be on a CUDA device, got DLPack device {tensor.device_type}")
    if (tensor.lanes != 1 or tensor.ndim > 32 or tensor.bits not in (8, 16, 32, 64)
            or tensor.code > cuda.LK_BOOLEAN or tensor.code in (3, 5)):
        raise TypeError(f"{name} must hold real numbers of 8 to 64 bits, got {array.dtype}")
    cdef int number = (
        cnp.NPY_UINT8 if tensor.bits == 8 else cnp.NPY_UINT16 if tensor.bits == 16
        else cnp.NPY_UINT32 if tensor.bits == 32 else cnp.NPY_UINT64
    )
    placed.view = view_of(capsule, tensor, number, flags, name)
    if not cnp.PyArray_ISALIGNED(placed.view):
        raise ValueError(f"{name} on a GPU must be aligned to its item size")
    placed.device, placed.code, placed.bits = tensor.device_id, tensor.code, tensor.bits
    return placed
