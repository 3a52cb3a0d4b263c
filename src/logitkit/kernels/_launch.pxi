# The CUDA side of a call.
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uintptr_t

from logitkit.kernels cimport _c as c
from logitkit.kernels cimport _cuda as cuda


cdef void *allocate_for(void *owner, size_t size, int64_t sampler) noexcept:
    cdef Launch launch = <Launch>owner
    cdef void *address
    try:
        memory = launch.empty((size or 1,), "uint8", &address)
        if sampler >= 0:
            launch.kept.append((<Chain>launch.chains[sampler]).memory)
            (<Chain>launch.chains[sampler]).memory = memory
        launch.kept.append(memory)
        return address
    except BaseException as error:
        launch.error = error
        return NULL


@cython.final
cdef class Launch:
    cdef cuda.lk_request request
    cdef object library, like, error
    cdef list kept, chains

    cdef Placed take(self, object array, str name):
        cdef Placed placed = place(array, name)
        if self.like is None:
            self.like, self.kept, self.request.device = array, [], placed.device
        elif placed.device != self.request.device:
            raise ValueError(
                f"{name} must be on the logits' device, {self.request.device}, got {placed.device}"
            )
        self.kept.append(placed)
        return placed

    cdef object empty(self, tuple shape, str dtype, void **address):
        array, start = self.library.empty(self.like, shape, dtype)
        address[0] = <void *><uintptr_t>start
        return array

    cdef bint take_column(self, int column, object values, str name, tuple shape,
                          c.lk_setting_kind kind) except -1:
        """False, and nothing done, unless the values are on a device."""
        if is_plain(values) or library_of(values) is None:
            return False
        if values.ndim and tuple(values.shape) != shape:
            raise ValueError(
                f"{name} must be a scalar or have one value per row, shape {shape}, "
                f"got shape {tuple(values.shape)}"
            )
        cdef Placed placed = self.take(values.reshape(-1) if values.ndim > 1 else values, name)
        cdef bint whole = placed.code == cuda.LK_SIGNED or placed.code == cuda.LK_UNSIGNED
        if (kind == c.LK_FLAG) != (placed.code == cuda.LK_BOOLEAN) or (
                kind == c.LK_INTEGER and not whole):
            wanted = {c.LK_REAL: "floats", c.LK_INTEGER: "integers", c.LK_FLAG: "booleans"}[kind]
            raise TypeError(f"{name} must hold {wanted}, got {values.dtype}")
        self.request.columns[column] = cuda.lk_column(
            cnp.PyArray_DATA(placed.view), placed.view.strides[0] if placed.view.ndim else 0,
            placed.code, placed.bits, False,
        )
        return True

    cdef int send_column(self, int column, cnp.ndarray values) except -1:
        """Contiguous int64 or float64 from the host."""
        self.kept.append(values)
        self.request.columns[column] = cuda.lk_column(
            cnp.PyArray_DATA(values), 8,
            cuda.LK_FLOATING if cnp.PyArray_ISFLOAT(values) else cuda.LK_SIGNED, 64, True,
        )
        return 0

    cdef cnp.ndarray take_mask(self, object mask, c.lk_mask *native):
        cdef Placed placed = self.take(mask, "mask")
        cdef cnp.ndarray view = placed.view
        if view.ndim and view.strides[view.ndim - 1] * 8 != placed.bits:
            dtype = str(mask.dtype).removeprefix("torch.")
            copy = self.empty(shape_of(view), dtype, &native.layout.data)
            copy[...] = mask
            view = self.take(copy, "mask").view
        describe_mask(
            view, placed.code == cuda.LK_BOOLEAN,
            placed.code <= cuda.LK_UNSIGNED and placed.bits == 32, mask, native,
        )
        return view

    cdef object tokens(self, tuple shape):
        return self.empty(shape, "int64", <void **>&self.request.results.tokens)

    cdef object numbers(self, tuple shape):
        return self.empty(shape, "float64", <void **>&self.request.results.numbers)

    cdef object ranks(self, tuple shape):
        return self.empty(shape, "int64", <void **>&self.request.results.ranks)

    cdef object top_values(self, tuple shape, bint wide):
        self.request.results.rows.dtype = c.LK_FLOAT64 if wide else c.LK_FLOAT32
        return self.empty(shape, "float64" if wide else "float32", &self.request.results.top_values)

    cdef tuple leaders(self, tuple batch, int64_t k, bint wide):
        self.request.k = k
        return (
            self.empty((*batch, k), "int64", <void **>&self.request.results.top_ids),
            self.top_values((*batch, k), wide),
        )

    cdef tuple report(self, tuple batch, int64_t k):
        return self.numbers(batch), self.ranks(batch), *self.leaders(batch, k, True)

    cdef int run(self, Call call, cuda.lk_operation operation) except -1:
        self.request.operation = operation
        self.request.allocate, self.request.owner = allocate_for, <void *>self
        if not current_stream(self.like, backend.device_type, self.request.device,
                              &self.request.stream):
            self.request.stream = <void *><uintptr_t>self.library.stream(self.like)
        cdef c.lk_status status = backend.run(&call.native, &self.request)
        if self.error is not None:
            error, self.error = self.error, None
            raise error
        if status == c.LK_ROW_CHANGED:
            raise RuntimeError(f"CUDA failed: {call.native.error.decode()}")
        return call.conclude(status)
