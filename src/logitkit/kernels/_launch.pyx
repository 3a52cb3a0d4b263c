"""The launch context of a call whose logits lie on a GPU."""

cimport cython
from libc.stdint cimport uintptr_t

from logitkit.kernels._arrays cimport borrow_on_device, describe_mask, device_library
from logitkit.kernels._arrays cimport require_backend, shape_of
from logitkit.kernels._dlpack cimport current_stream
from logitkit.kernels._settings cimport is_plain

cnp.import_array()


cdef void *allocate_for(void *owner, size_t size) noexcept:
    cdef Launch launch = <Launch>owner
    cdef void *address
    try:
        launch.kept.append(launch.empty((size or 1,), "uint8", &address))
        return address
    except BaseException as error:
        launch.error = error
        return NULL


@cython.final
cdef class Launch:
    """The first array that it borrows decides the device and the stream."""

    cdef Tensor borrow(self, object array, str name):
        cdef Tensor tensor = borrow_on_device(array, name)
        cdef cuda.lk_launch_context *context = &self.context
        if self.like is None:
            self.like, self.kept = array, []
            context.backend, context.device = require_backend(), tensor.device
            context.allocate, context.owner = allocate_for, <void *>self
            if not current_stream(array, context.backend.device_type, tensor.device,
                                  &context.stream):
                context.stream = <void *><uintptr_t>self.library.stream(array)
        elif tensor.device != context.device:
            raise ValueError(
                f"{name} must be on the logits' device, {context.device}, got {tensor.device}"
            )
        self.kept.append(tensor)
        return tensor

    cdef cnp.ndarray borrow_mask(self, object mask, c.lk_mask *native):
        cdef Tensor tensor = self.borrow(mask, "mask")
        cdef cnp.ndarray view = tensor.view
        if view.ndim and view.strides[view.ndim - 1] * 8 != tensor.bits:
            dtype = str(mask.dtype).removeprefix("torch.")
            copy = self.empty(shape_of(view), dtype, &native.layout.data)
            copy[...] = mask
            view = self.borrow(copy, "mask").view
        describe_mask(
            view, tensor.code == cuda.LK_BOOLEAN,
            tensor.code <= cuda.LK_UNSIGNED and tensor.bits == 32, mask, native,
        )
        return view

    cdef bint borrow_column(self, int column, object values, str name, tuple shape,
                            c.lk_setting_kind kind) except -1:
        """False, and nothing done, unless the values are on a device."""
        if is_plain(values) or device_library(values) is None:
            return False
        if values.ndim and tuple(values.shape) != shape:
            raise ValueError(
                f"{name} must be a scalar or have one value per row, shape {shape}, "
                f"got shape {tuple(values.shape)}"
            )
        cdef Tensor tensor = self.borrow(values.reshape(-1) if values.ndim > 1 else values, name)
        cdef bint whole = tensor.code == cuda.LK_SIGNED or tensor.code == cuda.LK_UNSIGNED
        if (kind == c.LK_FLAG) != (tensor.code == cuda.LK_BOOLEAN) or (
                kind == c.LK_INTEGER and not whole):
            wanted = {c.LK_REAL: "floats", c.LK_INTEGER: "integers", c.LK_FLAG: "booleans"}[kind]
            raise TypeError(f"{name} must hold {wanted}, got {values.dtype}")
        self.context.columns[column] = cuda.lk_column(
            cnp.PyArray_DATA(tensor.view), tensor.view.strides[0] if tensor.view.ndim else 0,
            tensor.code, tensor.bits, False,
        )
        return True

    cdef object empty(self, tuple shape, str dtype, void **address):
        array, start = self.library.empty(self.like, shape, dtype)
        address[0] = <void *><uintptr_t>start
        return array
