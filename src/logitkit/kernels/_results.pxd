cimport numpy as cnp
from libc.stdint cimport int64_t

from logitkit.kernels cimport _c as c
from logitkit.kernels cimport _cuda as cuda
from logitkit.kernels._call cimport Call


ctypedef c.lk_status (*row_writer)(c.lk_call *, const c.lk_output *) noexcept nogil

cdef object new_array(Call call, tuple shape, int number, void *address)
cdef object new_result(Call call, int number, void *address, cnp.npy_intp last=*)
cdef object new_scalar(Call call, int number, void *address)
cdef tuple new_reports(Call call, tuple batch, int64_t k, cuda.lk_results *out)
cdef object write_rows(Call call, row_writer kernel, object out)
cdef tuple top_tokens(Call call, int64_t k, bint as_logprobs)


cdef inline object deliver(Call call, object result):
    """In the library of the logits."""
    return result if call.torch is None else call.torch.from_numpy(result)


cdef inline object new_values(Call call, int number, void *address):
    """A value for each row, or as `new_scalar` for one row."""
    if call.is_single():
        return new_scalar(call, number, address)
    return deliver(call, new_result(call, number, address))
