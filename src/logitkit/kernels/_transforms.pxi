# The kernels that give whole rows.
import numpy as np

cimport numpy as cnp
from cpython.buffer cimport PyObject_CheckBuffer

from logitkit.kernels cimport _c as c
from logitkit.kernels cimport _cuda as cuda


ctypedef c.lk_status (*transform)(c.lk_call *, const c.lk_output *) noexcept nogil

cdef enum Overlap:
    APART
    SAME
    PARTIAL


cdef cnp.ndarray borrow_out(Call call, object out, c.lk_dtype wanted):
    cdef c.lk_dtype dtype = c.LK_FLOAT16
    cdef cnp.ndarray array = None
    cdef Placed placed
    if getattr(out, "requires_grad", False):
        raise ValueError("out must not require grad: autograd would not see the write")
    if call.launch is not None:
        if library_of(out) is not call.launch.library:
            raise TypeError(f"out must be like the logits, on their device, got {type(out)}")
        placed = call.launch.take(out, "out")
        array = placed.view if float_type(placed.code, placed.bits, &dtype) >= 0 else None
    elif isinstance(out, ndarray):
        array = out
    elif hasattr(type(out), "__dlpack__"):
        array = borrow_dlpack(out, "out", &dtype)
    elif PyObject_CheckBuffer(out):
        array = np.asarray(memoryview(out))
    if array is None or (call.launch is None and not is_native_float(array, &dtype)) or (
            dtype != wanted):
        raise TypeError(
            f"out must be an array of {'float64' if wanted == c.LK_FLOAT64 else 'float32'}, "
            f"got {getattr(out, 'dtype', type(out).__name__)}"
        )
    if not cnp.PyArray_SAMESHAPE(array, call.logits):
        raise ValueError(f"out must have shape {shape_of(call.logits)}, got {shape_of(array)}")
    if not cnp.PyArray_ISWRITEABLE(array):
        raise ValueError("out must be writable")
    return array


cdef (char *, char *) extent(cnp.ndarray array) noexcept:
    cdef char *low = <char *>cnp.PyArray_DATA(array)
    cdef char *high = low + cnp.PyArray_ITEMSIZE(array)
    cdef int axis
    for axis in range(array.ndim):
        low += min(array.strides[axis] * (array.shape[axis] - 1), 0)
        high += max(array.strides[axis] * (array.shape[axis] - 1), 0)
    return low, high


cdef Overlap overlap(Call call, cnp.ndarray out) except *:
    cdef Overlap found = APART
    cdef cnp.ndarray array
    cdef (char *, char *) written = extent(out), read
    for array in call.arrays or (call.logits,):
        read = extent(array)
        if read[0] < written[1] and written[0] < read[1]:
            if read[0] != written[0] or (<object>array).strides != (<object>out).strides:
                return PARTIAL
            found = SAME
    return found


cdef cnp.ndarray new_rows(Call call):
    """Aligned to a cache line: a vector store across two lines takes twice as long."""
    cdef int number = cnp.NPY_FLOAT64 if call.is_wide() else cnp.NPY_FLOAT32
    cdef cnp.npy_intp size = cnp.PyArray_SIZE(call.logits) + 16
    if size < 4096:
        return call.new_result(number, call.native.rows.width)
    cdef cnp.ndarray memory = cnp.PyArray_EMPTY(1, &size, number, 0)
    cdef char *start = <char *>cnp.PyArray_DATA(memory)
    cdef cnp.ndarray rows = cnp.PyArray_SimpleNewFromData(
        call.logits.ndim, call.logits.shape, number, start + (-<size_t>start & 63)
    )
    cnp.set_array_base(rows, memory)
    return rows


cdef object launch_rows(Call call, transform kernel, object out, list chains=None):
    cdef Launch launch = call.launch
    cdef c.lk_output *output = &launch.request.results.rows
    cdef cuda.lk_operation operation = (
        cuda.LK_OP_ADJUST if kernel == c.lk_adjust
        else cuda.LK_OP_FILTER if kernel == c.lk_filter_logits
        else cuda.LK_OP_LOG_SOFTMAX if kernel == c.lk_log_softmax else cuda.LK_OP_MERGE_PROBS
    )
    cdef cnp.ndarray target
    cdef Overlap shared
    output.dtype = c.LK_FLOAT64 if call.is_wide() else c.LK_FLOAT32
    result = None
    if out is not None:
        target = borrow_out(call, out, output.dtype)
        shared = overlap(call, target)
        # The other two read more of a row than the token that they write.
        if target.strides[target.ndim - 1] == cnp.PyArray_ITEMSIZE(target) and (
                shared == APART or shared == SAME and kernel in (c.lk_adjust, c.lk_log_softmax)):
            result = out
            call.keep(lay_out(target, &output.layout))
    if result is None:
        result = launch.empty(
            shape_of(call.logits), "float64" if call.is_wide() else "float32", &output.layout.data
        )
        output.layout.stride = call.native.rows.width * (8 if call.is_wide() else 4)
    if chains is None:
        launch.run(call, operation)
    else:
        launch_chains(call, chains, operation)
    if out is not None and result is not out:
        out[...] = result
    return result if out is None else out


cdef object write_rows(Call call, transform kernel, object out):
    if call.launch is not None:
        return launch_rows(call, kernel, out)
    cdef c.lk_output output
    cdef cnp.ndarray target = None, result
    cdef Overlap shared = APART
    output.dtype = c.LK_FLOAT64 if call.is_wide() else c.LK_FLOAT32
    if out is not None:
        target = borrow_out(call, out, output.dtype)
        shared = overlap(call, target)
    if (target is not None and shared != PARTIAL and cnp.PyArray_ISALIGNED(target)
            and target.strides[target.ndim - 1] == cnp.PyArray_ITEMSIZE(target)):
        result = target
        if shared == SAME and not call.marking:
            # Refuse before writing, so that an error leaves the input whole.
            output.layout.data = NULL
            call.finish(kernel(call.start(), &output))
    else:
        result = new_rows(call)
    call.keep(lay_out(result, &output.layout))
    call.finish(kernel(call.start(), &output))
    if target is None:
        return call.deliver(result)
    if result is not target:
        np.copyto(target, result)
    return out


def filter_logits(logits, *, temperature=1.0, top_k=None, top_p=None, min_p=None,
                  temperature_last=False, softcap=None, logit_bias=None, mask=None,
                  vocab_size=None, out=None, errors="raise"):
    """The adjusted logits of the tokens that `sample` could draw, and -inf for the rest.

    The temperature only places the cuts: it does not divide the result.
    """
    cdef Call call = open_call(logits, errors)
    set_cuts(call, temperature, top_k, top_p, min_p, temperature_last)
    call.adjust(softcap, logit_bias, mask, vocab_size)
    return write_rows(call, c.lk_filter_logits, out)


def softcap(logits, cap, *, vocab_size=None, out=None, errors="raise"):
    """cap * tanh(logits / cap). -inf and the dtype's lowest finite value give -inf."""
    if cap is None:
        raise TypeError("cap must be a float, got None")
    cdef Call call = open_call(logits, errors)
    call.adjust(cap, None, None, vocab_size)
    return write_rows(call, c.lk_adjust, out)


def log_softmax(logits, *, temperature=1.0, softcap=None, logit_bias=None, mask=None,
                vocab_size=None, out=None, errors="raise"):
    """The log-probability of every token."""
    cdef Call call = open_tempered(
        logits, temperature, softcap, logit_bias, mask, vocab_size, errors
    )
    return write_rows(call, c.lk_log_softmax, out)


def merge(rows, weights=None, mode="logits", *, vocab_size=None, out=None, errors="raise"):
    """The weighted sum of several arrays of logits, or the log of the mean of their softmaxes.

    Weights are normalised to sum to 1, unless one is negative. An array of weight 0 is not read.
    """
    if mode not in ("logits", "probs"):
        raise ValueError(f'mode must be "logits" or "probs", got {mode!r}')
    cdef list members = list_of_rows(rows)
    if mode == "probs":
        for member in members:
            if is_merged(member):
                raise ValueError('mode="probs" takes no Rows that are merged already')
    cdef Call call = open_call(merge_lazily(members, weights), errors)
    call.torch = torch_if_tensor(members[0])
    call.adjust(None, None, None, vocab_size)
    return write_rows(call, c.lk_merge_probs if mode == "probs" else c.lk_adjust, out)
