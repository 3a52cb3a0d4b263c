"""The kernels that take settings: each checks its arguments, and calls C once a batch."""

cimport numpy as cnp
from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t

from logitkit.kernels cimport _c as c
from logitkit.kernels cimport _cuda as cuda
from logitkit.kernels._call cimport Call, open_call
from logitkit.kernels._results cimport new_reports, new_values, top_tokens, write_rows
from logitkit.kernels._rows cimport rows_to_merge
from logitkit.kernels._settings cimport integer

cnp.import_array()


cdef extern from "api/private.h":
    c.lk_status lk_statistics(c.lk_call *, const int64_t *, int64_t, double *, double *,
                              double *) noexcept nogil

ctypedef c.lk_status (*reduction)(c.lk_call *, double *) noexcept nogil


cdef inline Call open_tempered(logits, temperature, softcap, logit_bias, mask, vocab_size, errors):
    cdef Call call = open_call(logits, errors)
    call.set_temperature(temperature)
    call.adjust(softcap, logit_bias, mask, vocab_size)
    return call


def sample(logits, *, temperature=1.0, top_k=None, top_p=None, min_p=None, temperature_last=False,
           softcap=None, logit_bias=None, mask=None, vocab_size=None, seed=None, step=None,
           sequence=None, draw=None, errors="raise"):
    """Draw a token from each row: an int for one row, an int64 array for a batch.

    The same logits, settings, seed, step and sequence give the same token on every machine and in
    every batch. Each setting is one value, or one per row. The other kernels share the
    settings that their signatures name.

    Args:
        logits: [..., vocabulary], from NumPy, torch, CuPy or DLPack; or Rows.
        temperature: 0 is greedy.
        top_k, top_p, min_p: Filters, applied in this order. None is off, as is a top_k of 0 or -1.
        temperature_last: Apply the filters at temperature 1.
        softcap: Replaces each logit by cap * tanh(logit / cap).
        logit_bias: {id: offset}, where -inf bans a token.
        mask: Booleans that are True for the allowed tokens. Or int32 words, in which token t is bit
            t & 31 of word t >> 5, and tokens past the end are forbidden. Words that cover under
            half of the vocabulary raise, since they are most likely token ids.
        vocab_size: Later ids are padding.
        seed: 64 bits. Without it, each call is fresh.
        step: 32 bits, which must change with each token. A seed needs it.
        sequence: Tells the samples of one seed apart; by default, the row's index.
        draw: A uniform number in [0, 1), in place of those three.
        errors: With "mark", a row with NaN or +inf, or with no token left, gives -1 (or NaN) in
            place of LogitsError.
    """
    cdef Call call = open_call(logits, errors)
    call.set_cuts(temperature, top_k, top_p, min_p, temperature_last)
    call.adjust(softcap, logit_bias, mask, vocab_size)
    cdef c.lk_draw *draws = call.draws(seed, step, sequence, draw)
    cdef int64_t *tokens
    result = new_values(call, cnp.NPY_INT64, &tokens)
    call.finish(c.lk_sample(call.start(), draws, tokens))
    return tokens[0] if result is None else result


def argmax(logits, *, softcap=None, logit_bias=None, mask=None, vocab_size=None, errors="raise"):
    """The best token of each row; among ties, the lowest id."""
    cdef Call call = open_call(logits, errors)
    call.adjust(softcap, logit_bias, mask, vocab_size)
    cdef int64_t *tokens
    result = new_values(call, cnp.NPY_INT64, &tokens)
    call.finish(c.lk_argmax(call.start(), tokens))
    return tokens[0] if result is None else result


def top_k(logits, k, *, softcap=None, logit_bias=None, mask=None, vocab_size=None, errors="raise"):
    """(ids, values) of each row's k best tokens, best first.

    A row with fewer than k finite tokens is padded with id -1 and value -inf.
    """
    cdef Call call = open_call(logits, errors)
    call.adjust(softcap, logit_bias, mask, vocab_size)
    return top_tokens(call, integer(k, "k", 0, call.native.rows.width), False)


def top_logprobs(logits, n, *, temperature=1.0, softcap=None, logit_bias=None, mask=None,
                 vocab_size=None, errors="raise"):
    """(ids, log-probabilities) of each row's n best tokens, best first, padded as by `top_k`."""
    cdef Call call = open_tempered(
        logits, temperature, softcap, logit_bias, mask, vocab_size, errors
    )
    return top_tokens(call, integer(n, "n", 0, call.native.rows.width), True)


cdef object reduce_rows(Call call, reduction kernel):
    cdef double *values
    result = new_values(call, cnp.NPY_FLOAT64, &values)
    call.finish(kernel(call.start(), values))
    return values[0] if result is None else result


def logsumexp(logits, *, temperature=1.0, softcap=None, logit_bias=None, mask=None,
              vocab_size=None, errors="raise"):
    """ln sum exp(y / temperature) of each row: a float, or a float64 array for a batch."""
    return reduce_rows(
        open_tempered(logits, temperature, softcap, logit_bias, mask, vocab_size, errors),
        c.lk_logsumexp,
    )


def entropy(logits, *, temperature=1.0, softcap=None, logit_bias=None, mask=None, vocab_size=None,
            errors="raise"):
    """The entropy of each row's softmax, in nats."""
    return reduce_rows(
        open_tempered(logits, temperature, softcap, logit_bias, mask, vocab_size, errors),
        c.lk_entropy,
    )


def nll(logits, targets, *, temperature=1.0, softcap=None, logit_bias=None, mask=None,
        vocab_size=None, ignore_index=-100, support=None, return_entropy=False, errors="raise"):
    """The negative log-probability of each row's target.

    A row whose target is `ignore_index` is not read and gives 0. `support` lists, for each row, the
    ids to normalise over, padded with -1. With `return_entropy`, the result is (nll, entropy).

    In `support`, an id counts once, and a target that is not listed gives +inf. It takes no `mask`,
    `logit_bias` or Rows. A bad row that is marked with NaN gets a NaN gradient, unless the loss
    gives it the weight 0.
    """
    if support is not None or return_entropy is not False:
        from logitkit.kernels.support import nll_with_options
        return nll_with_options(
            statistics, logits, targets, support, return_entropy, temperature=temperature,
            softcap=softcap, logit_bias=logit_bias, mask=mask, vocab_size=vocab_size,
            ignore_index=ignore_index, errors=errors,
        )
    cdef Call call = open_tempered(
        logits, temperature, softcap, logit_bias, mask, vocab_size, errors
    )
    cdef int64_t ignored = integer(ignore_index, "ignore_index", INT64_MIN, INT64_MAX)
    cdef int64_t *ids = call.targets(targets)
    cdef double *values
    result = new_values(call, cnp.NPY_FLOAT64, &values)
    call.finish(c.lk_nll(call.start(), ids, ignored, values))
    return values[0] if result is None else result


def statistics(logits, targets=None, with_entropy=False, *, temperature=1.0, softcap=None,
               logit_bias=None, mask=None, vocab_size=None, ignore_index=-100, errors="raise"):
    """From one read: the logsumexp, the nll if there are targets, and the entropy if asked for."""
    cdef Call call = open_tempered(
        logits, temperature, softcap, logit_bias, mask, vocab_size, errors
    )
    cdef int64_t ignored = integer(ignore_index, "ignore_index", INT64_MIN, INT64_MAX)
    cdef int64_t *ids = NULL if targets is None else call.targets(targets)
    cdef double *values[3]
    values[1] = values[2] = NULL
    wanted = [0] + [1] * (targets is not None) + [2] * with_entropy
    results = [new_values(call, cnp.NPY_FLOAT64, &values[<int>i]) for i in wanted]
    call.finish(lk_statistics(call.start(), ids, ignored, values[0], values[1], values[2]))
    return tuple([values[<int>i][0] if one is None else one for i, one in zip(wanted, results)])


def report_tokens(logits, targets, n=0, *, temperature=1.0, softcap=None, vocab_size=None,
                  errors="raise"):
    """(log-probabilities, ranks, top ids, top log-probabilities) for each row's target.

    Ranks start at 1; a target at -inf has rank -1. All four are NumPy arrays, or on the device.
    """
    cdef Call call = open_tempered(logits, temperature, softcap, None, None, vocab_size, errors)
    cdef int64_t k = integer(n, "n", 0, call.native.rows.width)
    cdef int64_t *ids = call.targets(targets)
    cdef cuda.lk_results out
    arrays = new_reports(call, call.batch_shape(), k, &out)
    call.finish(c.lk_report_arrays(
        call.start(), ids, out.numbers, out.ranks, k, out.top_ids, <double *>out.top_values
    ))
    return arrays


def filter_logits(logits, *, temperature=1.0, top_k=None, top_p=None, min_p=None,
                  temperature_last=False, softcap=None, logit_bias=None, mask=None,
                  vocab_size=None, out=None, errors="raise"):
    """The adjusted logits of the tokens that `sample` could draw, and -inf for the rest.

    The temperature only places the cuts: it does not divide the result. `out` has the result's
    shape and dtype, and may overlap the input. If a call in place raises, the input is unchanged.
    """
    cdef Call call = open_call(logits, errors)
    call.set_cuts(temperature, top_k, top_p, min_p, temperature_last)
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
    With `mode="probs"`, no weight may be negative. Otherwise, -inf in any array bans that token.
    """
    if mode not in ("logits", "probs"):
        raise ValueError(f'mode must be "logits" or "probs", got {mode!r}')
    first, merged = rows_to_merge(rows, weights, mode == "probs")
    cdef Call call = open_call(merged, errors)
    call.deliver_like(first)
    call.adjust(None, None, None, vocab_size)
    return write_rows(call, c.lk_merge_probs if mode == "probs" else c.lk_adjust, out)
