# Borrowing another library's tensor through DLPack.
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from logitkit.kernels cimport _c as c


cdef struct DLTensor:
    char *data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides
    uint64_t byte_offset

cdef struct DLVersioned:
    uint32_t major, minor
    void *manager
    void (*deleter)(DLVersioned *) noexcept
    uint64_t flags
    DLTensor tensor

cdef struct DLExchange:
    uint32_t major, minor
    void *previous
    void *allocate
    int (*export)(void *, DLVersioned **) except -1

cdef enum:
    DL_CPU = 1
    DL_PINNED_CUDA = 3
    DL_PINNED_ROCM = 11
    DL_FLOAT = 2
    DL_BFLOAT = 4
    DL_READ_ONLY_OR_COPIED = 3


cdef void release_exported(object capsule) noexcept:
    cdef DLVersioned *exported = <DLVersioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned")
    if exported.deleter:
        exported.deleter(exported)


cdef object export_capsule(object tensor):
    # Where a library has it, the C entry saves the microseconds of a Python __dlpack__.
    cdef DLExchange *exchange
    cdef DLVersioned *exported
    table = getattr(type(tensor), "__dlpack_c_exchange_api__", None)
    if PyCapsule_IsValid(table, "dlpack_exchange_api"):
        exchange = <DLExchange *>PyCapsule_GetPointer(table, "dlpack_exchange_api")
        if exchange.major == 1:
            exchange.export(<void *>tensor, &exported)
            return PyCapsule_New(exported, "dltensor_versioned", release_exported)
    if getattr(tensor, "requires_grad", False):
        tensor = tensor.detach()
    try:
        return tensor.__dlpack__(max_version=(1, 0))
    except TypeError:
        return tensor.__dlpack__()


cdef cnp.ndarray borrow_dlpack(object source, str name, c.lk_dtype *dtype):
    """A view of a float tensor, with bfloat16 as uint16; None for any other dtype."""
    cdef DLVersioned *versioned
    cdef DLTensor *tensor
    cdef cnp.npy_intp shape[32]
    cdef cnp.npy_intp strides[32]
    cdef int axis, number, flags = 0
    # The capsule stays unconsumed, so it frees the tensor when the view lets go of it.
    capsule = export_capsule(source)
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        versioned = <DLVersioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        tensor = &versioned.tensor
        if not versioned.flags & DL_READ_ONLY_OR_COPIED:
            flags = cnp.NPY_ARRAY_WRITEABLE
    else:
        tensor = <DLTensor *>PyCapsule_GetPointer(capsule, "dltensor")
    if tensor.device_type not in (DL_CPU, DL_PINNED_CUDA, DL_PINNED_ROCM):
        raise TypeError(f"{name} must be in CPU memory, got DLPack device {tensor.device_type}")
    if tensor.lanes != 1 or tensor.ndim > 32:
        return None
    if tensor.code == DL_BFLOAT and tensor.bits == 16:
        dtype[0], number = c.LK_BFLOAT16, cnp.NPY_UINT16
    elif tensor.code == DL_FLOAT and tensor.bits == 16:
        dtype[0], number = c.LK_FLOAT16, cnp.NPY_FLOAT16
    elif tensor.code == DL_FLOAT and tensor.bits == 32:
        dtype[0], number = c.LK_FLOAT32, cnp.NPY_FLOAT32
    elif tensor.code == DL_FLOAT and tensor.bits == 64:
        dtype[0], number = c.LK_FLOAT64, cnp.NPY_FLOAT64
    else:
        return None
    for axis in range(tensor.ndim):
        shape[axis] = tensor.shape[axis]
        strides[axis] = tensor.strides[axis] * (tensor.bits // 8) if tensor.strides else 0
    cdef cnp.ndarray view = cnp.PyArray_New(
        cnp.ndarray, tensor.ndim, shape, number, &strides[0] if tensor.strides else NULL,
        tensor.data + tensor.byte_offset, 0, flags, <object>NULL,
    )
    if not tensor.data and cnp.PyArray_SIZE(view):
        raise TypeError(f"{name} holds no data")
    cnp.set_array_base(view, capsule)
    return view
