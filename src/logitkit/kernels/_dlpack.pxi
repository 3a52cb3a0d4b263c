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
    void *adopt
    void *describe
    int (*current_stream)(int32_t, int32_t, void **) except -1

cdef enum:
    DL_CPU = 1
    DL_PINNED_CUDA = 3
    DL_PINNED_ROCM = 11
    DL_MANAGED_CUDA = 13
    DL_FLOAT = 2
    DL_BFLOAT = 4
    DL_READ_ONLY_OR_COPIED = 3


cdef void release_exported(object capsule) noexcept:
    cdef DLVersioned *exported = <DLVersioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned")
    if exported.deleter:
        exported.deleter(exported)


cdef DLExchange *exchange_of(object tensor) except? NULL:
    """Where a library has them, its C entries save the microseconds of Python calls."""
    table = getattr(type(tensor), "__dlpack_c_exchange_api__", None)
    if not PyCapsule_IsValid(table, "dlpack_exchange_api"):
        return NULL
    cdef DLExchange *exchange = <DLExchange *>PyCapsule_GetPointer(table, "dlpack_exchange_api")
    return exchange if exchange.major == 1 else NULL


cdef bint current_stream(object tensor, int32_t device_type, int32_t device,
                         void **stream) except -1:
    """False if the library must be asked in Python."""
    cdef DLExchange *exchange = exchange_of(tensor)
    return exchange != NULL and exchange.current_stream(device_type, device, stream) == 0


cdef object export_capsule(object tensor, object stream=None):
    cdef DLExchange *exchange = exchange_of(tensor)
    cdef DLVersioned *exported
    if exchange:
        exchange.export(<void *>tensor, &exported)
        return PyCapsule_New(exported, "dltensor_versioned", release_exported)
    if getattr(tensor, "requires_grad", False):
        tensor = tensor.detach()
    options = {} if stream is None else {"stream": stream}
    try:
        return tensor.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        return tensor.__dlpack__(**options)


cdef DLTensor *open_capsule(object capsule, int *flags) except NULL:
    cdef DLVersioned *versioned
    flags[0] = 0
    if not PyCapsule_IsValid(capsule, "dltensor_versioned"):
        return <DLTensor *>PyCapsule_GetPointer(capsule, "dltensor")
    versioned = <DLVersioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned")
    if not versioned.flags & DL_READ_ONLY_OR_COPIED:
        flags[0] = cnp.NPY_ARRAY_WRITEABLE
    return &versioned.tensor


cdef int float_type(uint8_t code, uint8_t bits, c.lk_dtype *dtype) noexcept:
    """NumPy's number for it, with bfloat16 as uint16; -1 for what is no float."""
    if code == DL_BFLOAT and bits == 16:
        dtype[0] = c.LK_BFLOAT16
        return cnp.NPY_UINT16
    if code != DL_FLOAT or bits not in (16, 32, 64):
        return -1
    dtype[0] = c.LK_FLOAT16 if bits == 16 else c.LK_FLOAT32 if bits == 32 else c.LK_FLOAT64
    return cnp.NPY_FLOAT16 if bits == 16 else cnp.NPY_FLOAT32 if bits == 32 else cnp.NPY_FLOAT64


cdef cnp.ndarray view_of(object capsule, DLTensor *tensor, int number, int flags, str name):
    """The capsule stays unconsumed, so it frees the tensor when the view lets go of it."""
    cdef cnp.npy_intp shape[32]
    cdef cnp.npy_intp strides[32]
    cdef int axis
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


cdef cnp.ndarray borrow_dlpack(object source, str name, c.lk_dtype *dtype):
    """A view of a float tensor in CPU memory; None for any other dtype."""
    cdef int flags
    capsule = export_capsule(source)
    cdef DLTensor *tensor = open_capsule(capsule, &flags)
    if tensor.device_type not in (DL_CPU, DL_PINNED_CUDA, DL_PINNED_ROCM):
        raise TypeError(
            f"{name} must be in CPU memory, got DLPack device {tensor.device_type}: on a GPU, the "
            "logits and their arrays must all be torch's or CuPy's"
        )
    cdef int number = float_type(tensor.code, tensor.bits, dtype)
    if number < 0 or tensor.lanes != 1 or tensor.ndim > 32:
        return None
    return view_of(capsule, tensor, number, flags, name)
