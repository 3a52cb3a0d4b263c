"""Seeing any array, on the host or a device, as a NumPy view."""

import sys

import numpy as np

from logitkit.checks import MAX_ROWS, bounded_list

from cpython.object cimport PyObject_Call
from libc.stdint cimport int64_t, uintptr_t

from logitkit.kernels._dlpack cimport DL_CPU, device_tensor, host_tensor

cnp.import_array()

cdef object ndarray = np.ndarray
cdef dict loaded_modules = sys.modules
cdef int64_t most_rows = MAX_ROWS
cdef const cuda.lk_backend *backend = NULL
cdef object devices = None


cdef inline cnp.ndarray check_shape(cnp.ndarray array, str name):
    """It comes before any copy: a broadcast array may be vast."""
    cdef int axis
    cdef double rows = 1
    if array.ndim == 0 or not 1 <= array.shape[array.ndim - 1] <= c.LK_MAX_VOCABULARY:
        raise ValueError(
            f"{name} must have a last axis of 1 to {c.LK_MAX_VOCABULARY} tokens, "
            f"got shape {shape_of(array)}"
        )
    for axis in range(array.ndim - 1):
        rows *= max(array.shape[axis], 1)
    if rows > most_rows:
        raise ValueError(f"{name} must have at most {MAX_ROWS} rows, got shape {shape_of(array)}")
    return array


cdef bint is_native_float(cnp.ndarray array, c.lk_dtype *dtype) noexcept:
    cdef int number = cnp.PyArray_TYPE(array)
    if number == cnp.NPY_FLOAT32:
        dtype[0] = c.LK_FLOAT32
    elif number == cnp.NPY_FLOAT16:
        dtype[0] = c.LK_FLOAT16
    elif number == cnp.NPY_FLOAT64:
        dtype[0] = c.LK_FLOAT64
    else:
        return False
    return cnp.PyArray_ISNOTSWAPPED(array)


cdef cnp.ndarray as_numpy(object value, str name):
    if isinstance(value, ndarray) and type(value).__name__ == "MaskedArray":
        raise TypeError(f"{name} must not be a masked array; pass its mask as `mask`")
    if type(value) is range:
        value = bounded_list(value, name)
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} is not an array: {error}") from None


cdef cnp.ndarray borrow_logits(object value, str name, c.lk_dtype *dtype):
    """A view of the floats in `value`, or a float64 copy of other numbers."""
    cdef cnp.ndarray array
    if type(value) is ndarray:
        array = <cnp.ndarray>value
    else:
        if hasattr(type(value), "__dlpack__") and not isinstance(value, ndarray):
            tensor = host_tensor(value, name)
            if tensor.is_float:
                dtype[0] = tensor.dtype
                return check_shape(tensor.view, name)
        array = as_numpy(value, name)
    if is_native_float(array, dtype):
        return check_shape(array, name)
    if array.dtype.type.__name__ == "bfloat16":
        dtype[0] = c.LK_BFLOAT16
        return check_shape(array, name)
    if array.dtype.kind not in "fiu" or array.itemsize > 8:
        raise TypeError(f"{name} must hold real numbers of at most 64 bits, got {array.dtype}")
    check_shape(array, name)
    array = array.astype(array.dtype.newbyteorder("=") if array.dtype.kind == "f" else np.float64)
    is_native_float(array, dtype)
    return array


cdef object torch_if_tensor(object value):
    if type(value) is ndarray:
        return None
    torch = loaded_modules.get("torch")
    return torch if torch is not None and isinstance(value, torch.Tensor) else None


cdef bint requires_grad(object value, bint of_items) except -1:
    if value is None or type(value) is int or type(value) is float:
        return False
    if of_items and isinstance(value, (list, tuple, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            if requires_grad(each, False):
                return True
        return False
    return getattr(value, "requires_grad", False)


def call_unless_gradient(kernel, tuple arguments, dict keywords, bint has_none):
    """The kernel's result; None if autograd must see the call."""
    cdef bint found = False, takes_lists
    if not has_none:
        forward_ad = loaded_modules.get("torch.autograd.forward_ad")
        if forward_ad is not None and forward_ad._current_level >= 0:
            raise RuntimeError(f"{kernel.__name__} has no forward-mode gradient")
        takes_lists = kernel.__name__ == "merge"
        for value in arguments:
            found |= requires_grad(value, takes_lists)
        for value in keywords.values():
            found |= requires_grad(value, True)
    if found and loaded_modules["torch"].is_grad_enabled():
        return None
    return PyObject_Call(kernel, arguments, keywords)


def like(source, result):
    """A NumPy result as a kernel would give it for this input."""
    torch = torch_if_tensor(source)
    return torch.from_numpy(result) if torch is not None and type(result) is ndarray else result


cdef int describe_mask(cnp.ndarray view, bint flags, bint words, object mask,
                       c.lk_mask *native) except -1:
    if not flags and not words:
        raise TypeError(f"mask must be booleans or a 32-bit bitmask, got {mask.dtype}")
    if view.ndim == 0:
        raise ValueError("mask must have a last axis of tokens, got a scalar")
    native.kind = c.LK_MASK_BYTES if flags else c.LK_MASK_BITS
    native.length = view.shape[view.ndim - 1]
    return 0


cdef cnp.ndarray borrow_mask(object mask, c.lk_mask *native):
    """Sets the kind and length, and returns the mask with contiguous rows."""
    cdef cnp.ndarray array = mask if type(mask) is ndarray else as_numpy(mask, "mask")
    describe_mask(
        array, cnp.PyArray_ISBOOL(array),
        cnp.PyArray_ISINTEGER(array) and cnp.PyArray_ITEMSIZE(array) == 4, array, native,
    )
    if (array.strides[array.ndim - 1] == cnp.PyArray_ITEMSIZE(array)
            and cnp.PyArray_ISNOTSWAPPED(array)):
        return array
    return np.ascontiguousarray(check_shape(array, "mask"), array.dtype.newbyteorder("="))


cdef object lay_out(cnp.ndarray array, c.lk_layout *layout):
    """Where the rows of `array` start. Returns what must be kept alive for that, or None."""
    cdef int axis
    cdef cnp.npy_intp rows = 1
    layout.data = cnp.PyArray_DATA(array)
    layout.stride = 0
    layout.offsets = NULL
    for axis in range(array.ndim - 2, -1, -1):
        if array.shape[axis] == 1:
            continue
        if rows == 1:
            layout.stride = array.strides[axis]
        elif array.strides[axis] != rows * layout.stride:
            return lay_out_unevenly(array, layout)
        rows *= array.shape[axis]
    return None


cdef object lay_out_unevenly(cnp.ndarray array, c.lk_layout *layout):
    cdef cnp.ndarray offsets = np.zeros(1, np.int64)
    for axis in range(array.ndim - 1):
        steps = np.arange(array.shape[axis], dtype=np.int64) * array.strides[axis]
        offsets = np.add.outer(offsets, steps).ravel()
    layout.offsets = <int64_t *>cnp.PyArray_DATA(offsets)
    return offsets


def use_backend(path):
    """Load another build of the CUDA kernels; None goes back to the installed one."""
    global backend, devices
    import logitkit.kernels.devices as module
    devices, backend = module, NULL
    if path is not None:
        backend = <const cuda.lk_backend *><uintptr_t>devices.load_backend(path)


cdef const cuda.lk_backend *require_backend() except NULL:
    if not backend:
        from pathlib import Path
        use_backend(Path(__file__).parent.parent / "lib" / "liblogitkit_cuda.so")
    return backend


def set_launch_shape(int cluster_size=0, bint split=False):
    """For tests: the thread blocks that read a row, and whether as on a GPU without clusters."""
    require_backend().set_shape(cluster_size, split)


cdef object device_library(object value):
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


def to_host(array):
    """The array in NumPy. For one on a device, this waits for it."""
    library = device_library(array)
    return np.asarray(array) if library is None else library.to_host(array)


cdef Tensor borrow_on_device(object array, str name):
    # -1 asks for no wait between streams: the kernels run on the library's current one.
    stream = -1 if torch_if_tensor(array) is None else None
    return device_tensor(array, name, require_backend().device_type, stream)


cdef cnp.ndarray device_logits(Tensor tensor, object logits, str name, c.lk_dtype *dtype):
    if not tensor.is_float:
        raise TypeError(f"{name} on a GPU must hold floats, got {logits.dtype}")
    dtype[0] = tensor.dtype
    return check_shape(tensor.view, name)
