# The kernels that give token ids.
cimport numpy as cnp
from libc.stdint cimport UINT32_MAX, int64_t, uint32_t, uint64_t

from logitkit.kernels cimport _c as c
from logitkit.kernels cimport _cuda as cuda


cdef inline int64_t counter(object value, str name) except -1:
    return integer(value, name, 0, UINT32_MAX)


cdef int fill_draws(Call call, c.lk_draw *draws, seed, step, sequence, draw) except -1:
    cdef int64_t row, count = call.native.rows.count
    cdef list uniforms, seeds, steps, sequences
    if draw is not None:
        if seed is not None or step is not None or sequence is not None:
            raise ValueError("draw takes the place of seed, step and sequence: pass it alone")
        if call.takes_column(cuda.LK_COLUMN_draw, draw, "draw", c.LK_REAL):
            draw = 0.0
        uniforms = call.per_row(draw, "draw")
        for row in range(count):
            draws[row].use_uniform = True
            draws[row].uniform = real(of_row(draw, uniforms, row), "draw")
        return 0
    if seed is not None and step is None:
        raise ValueError(
            "seed needs step, which must change with each token: the same noise at every step "
            "makes a text repeat itself"
        )
    if call.launch is not None:
        call.launch.request.seeded = seed is not None and not (
            isinstance(seed, (list, tuple)) and any([each is None for each in seed])
        )
        if call.takes_column(cuda.LK_COLUMN_sequence, sequence, "sequence", c.LK_INTEGER):
            sequence = 0
        if call.takes_column(cuda.LK_COLUMN_step, step, "step", c.LK_INTEGER):
            step = 0
        if call.takes_column(cuda.LK_COLUMN_seed, seed, "seed", c.LK_INTEGER):
            seed, sequence = 0, 0 if sequence is None and seed.ndim else sequence
    seeds, steps = call.per_row(seed, "seed"), call.per_row(step, "step")
    sequences = call.per_row(sequence, "sequence")
    cdef uint64_t shared = seed_of(seed) if seeds is None else 0
    for row in range(count):
        draws[row].use_uniform = False
        draws[row].seed = shared if seeds is None else seed_of(seeds[row])
        draws[row].step = 0
        if step is not None:
            draws[row].step = counter(of_row(step, steps, row), "step")
        draws[row].sequence = <uint32_t>row if seeds is None else 0
        if sequence is not None:
            draws[row].sequence = counter(of_row(sequence, sequences, row), "sequence")
    if seed is None and sequence is not None:  # rows with one sequence must still be fresh
        for row in range(count):
            draws[row].seed = c.lk_fresh_seed()
    return 0


cdef c.lk_draw *draws_of(Call call, seed, step, sequence, draw) except NULL:
    cdef c.lk_draw *draws = <c.lk_draw *>call.allocate(call.native.rows.count, sizeof(c.lk_draw))
    fill_draws(call, draws, seed, step, sequence, draw)
    return draws


cdef object launch_tokens(Call call, cuda.lk_operation operation):
    tokens = call.launch.tokens(call.batch_shape())
    call.launch.run(call, operation)
    return tokens


def sample(logits, *, temperature=1.0, top_k=None, top_p=None, min_p=None, temperature_last=False,
           softcap=None, logit_bias=None, mask=None, vocab_size=None, seed=None, step=None,
           sequence=None, draw=None, errors="raise"):
    """Draw a token from each row: an int for one row, an int64 array for a batch.

    The same logits, settings, seed, step and sequence give the same token on every machine and in
    every batch. Numeric settings, seeds and steps are scalars or one per row.
    """
    cdef Call call = open_call(logits, errors)
    set_cuts(call, temperature, top_k, top_p, min_p, temperature_last)
    call.adjust(softcap, logit_bias, mask, vocab_size)
    cdef c.lk_draw one_draw
    cdef int64_t token
    if call.launch is not None:
        call.launch.request.draws = draws_of(call, seed, step, sequence, draw)
        return launch_tokens(call, cuda.LK_OP_SAMPLE)
    if call.is_single():
        fill_draws(call, &one_draw, seed, step, sequence, draw)
        call.finish(c.lk_sample(call.start(), &one_draw, &token))
        return token
    cdef cnp.ndarray tokens = call.new_result(cnp.NPY_INT64)
    cdef c.lk_draw *draws = draws_of(call, seed, step, sequence, draw)
    call.finish(c.lk_sample(call.start(), draws, <int64_t *>cnp.PyArray_DATA(tokens)))
    return call.deliver(tokens)


def argmax(logits, *, softcap=None, logit_bias=None, mask=None, vocab_size=None, errors="raise"):
    """The best token of each row; among ties, the lowest id."""
    cdef Call call = open_call(logits, errors)
    call.adjust(softcap, logit_bias, mask, vocab_size)
    cdef int64_t token
    if call.launch is not None:
        return launch_tokens(call, cuda.LK_OP_ARGMAX)
    if call.is_single():
        call.finish(c.lk_argmax(call.start(), &token))
        return token
    cdef cnp.ndarray tokens = call.new_result(cnp.NPY_INT64)
    call.finish(c.lk_argmax(call.start(), <int64_t *>cnp.PyArray_DATA(tokens)))
    return call.deliver(tokens)


ctypedef c.lk_status (*top_kernel)(c.lk_call *, int64_t, int64_t *, double *) noexcept nogil


cdef tuple leaders(Call call, top_kernel kernel, object count, str name):
    cdef int64_t k = integer(count, name, 0, call.native.rows.width)
    if call.launch is not None:
        found = call.launch.leaders(call.batch_shape(), k, call.is_wide())
        call.launch.run(call, cuda.LK_OP_TOP_K if kernel == c.lk_top_k else cuda.LK_OP_TOP_LOGPROBS)
        return found
    cdef cnp.ndarray ids = call.new_result(cnp.NPY_INT64, k)
    cdef cnp.ndarray values = call.new_result(cnp.NPY_FLOAT64, k)
    cdef double *wide = <double *>cnp.PyArray_DATA(values)
    call.finish(kernel(call.start(), k, <int64_t *>cnp.PyArray_DATA(ids), wide))
    return call.deliver(ids), call.deliver(values if call.is_wide() else narrowed(values))


cdef cnp.ndarray narrowed(cnp.ndarray wide):
    cdef cnp.ndarray values = cnp.PyArray_EMPTY(wide.ndim, wide.shape, cnp.NPY_FLOAT32, 0)
    cdef cnp.npy_intp i
    for i in range(cnp.PyArray_SIZE(wide)):
        (<float *>cnp.PyArray_DATA(values))[i] = c.lk_narrow((<double *>cnp.PyArray_DATA(wide))[i])
    return values


def top_k(logits, k, *, softcap=None, logit_bias=None, mask=None, vocab_size=None, errors="raise"):
    """(ids, values) of each row's k best tokens, best first.

    A row with fewer than k finite tokens is padded with id -1 and value -inf.
    """
    cdef Call call = open_call(logits, errors)
    call.adjust(softcap, logit_bias, mask, vocab_size)
    return leaders(call, c.lk_top_k, k, "k")


def top_logprobs(logits, n, *, temperature=1.0, softcap=None, logit_bias=None, mask=None,
                 vocab_size=None, errors="raise"):
    """(ids, log-probabilities) of each row's n best tokens, best first, padded as by `top_k`."""
    cdef Call call = open_tempered(
        logits, temperature, softcap, logit_bias, mask, vocab_size, errors
    )
    return leaders(call, c.lk_top_logprobs, n, "n")


def fold_prompt(seed, prompt):
    """The seed for what follows these token ids, so that prompts do not share their noise."""
    cdef cnp.ndarray tokens = token_array(prompt, "prompt")
    return c.lk_fold_prompt(seed_of(seed), ids_of(tokens).ids, ids_of(tokens).count)
