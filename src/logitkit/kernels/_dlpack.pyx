"""Borrowing another library's tensor through DLPack."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

cnp.import_array()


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
    DL_PINNED_CUDA = 3
    DL_PINNED_ROCM = 11
    DL_MANAGED_CUDA = 13
    DL_FLOAT = 2
    DL_BFLOAT = 4
    DL_BOOL = 6
    DL_READ_ONLY_OR_COPIED = 3


@cython.final
cdef class Tensor:
    """`view` has the tensor's address, shape and strides, or is None if it holds no real numbers.

    Items that NumPy has no float for show as unsigned. Those on a device must never be read.
    """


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


cdef bint current_stream(object source, int32_t device_type, int32_t device,
                         void **stream) except -1:
    """False if the library must be asked in Python."""
    cdef DLExchange *exchange = exchange_of(source)
    return exchange != NULL and exchange.current_stream(device_type, device, stream) == 0


cdef object export_capsule(object tensor, object stream):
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


cdef Tensor describe(object capsule, DLTensor *tensor, int flags, str name):
    cdef Tensor found = Tensor.__new__(Tensor)
    cdef uint8_t code = tensor.code, bits = tensor.bits
    cdef int number
    if (tensor.lanes != 1 or tensor.ndim > 32 or bits not in (8, 16, 32, 64)
            or (code > DL_FLOAT and code not in (DL_BFLOAT, DL_BOOL))):
        return found
    if code == DL_FLOAT and bits > 8:
        found.is_float = True
        found.dtype = c.LK_FLOAT16 if bits == 16 else c.LK_FLOAT32 if bits == 32 else c.LK_FLOAT64
        number = (
            cnp.NPY_FLOAT16 if bits == 16 else cnp.NPY_FLOAT32 if bits == 32 else cnp.NPY_FLOAT64
        )
    else:
        found.is_float, found.dtype = code == DL_BFLOAT and bits == 16, c.LK_BFLOAT16
        number = (
            cnp.NPY_UINT8 if bits == 8 else cnp.NPY_UINT16 if bits == 16
            else cnp.NPY_UINT32 if bits == 32 else cnp.NPY_UINT64
        )
    found.view = view_of(capsule, tensor, number, flags, name)
    found.device, found.code, found.bits = tensor.device_id, code, bits
    return found


cdef Tensor host_tensor(object source, str name):
    cdef int flags
    capsule = export_capsule(source, None)
    cdef DLTensor *tensor = open_capsule(capsule, &flags)
    if tensor.device_type not in (DL_CPU, DL_PINNED_CUDA, DL_PINNED_ROCM):
        raise TypeError(
            f"{name} must be in CPU memory, got DLPack device {tensor.device_type}: on a GPU, the "
            "logits and their arrays must all be torch's or CuPy's"
        )
    return describe(capsule, tensor, flags, name)


cdef Tensor device_tensor(object source, str name, int32_t device_type, object stream):
    cdef int flags
    capsule = export_capsule(source, stream)
    cdef DLTensor *tensor = open_capsule(capsule, &flags)
    if tensor.device_type != device_type and tensor.device_type != DL_MANAGED_CUDA:
        raise TypeError(f"{name} must be on a CUDA device, got DLPack device {tensor.device_type}")
    cdef Tensor found = describe(capsule, tensor, flags, name)
    if found.view is None:
        raise TypeError(f"{name} must hold real numbers of 8 to 64 bits, got {source.dtype}")
    if not cnp.PyArray_ISALIGNED(found.view):
        raise ValueError(f"{name} on a GPU must be aligned to its item size")
    return found
