# Samplers whose logits lie on a GPU.
import numpy as np

from libc.stdint cimport int64_t

from logitkit.kernels cimport _c as c
from logitkit.kernels cimport _cuda as cuda


cdef int launch_chains(Call call, list chains, cuda.lk_operation operation) except -1:
    """Each chain has an equal share of the rows."""
    cdef Launch launch = call.launch
    cdef Py_ssize_t row, count = len(chains), rows = call.native.rows.count
    cdef cuda.lk_mirror **mirrors = <cuda.lk_mirror **>call.allocate(count, sizeof(void *))
    cdef Chain chain
    for row in range(count):
        chain = <Chain?>chains[row]
        if chain.missing_on_device is not None:
            raise NotImplementedError(
                f"{chain.missing_on_device} has no CUDA kernel: leave it out, or give this Sampler "
                "logits in CPU memory"
            )
        if chain.mirror.memory and (chain.device != launch.request.device):
            chain.idle()
            chain.drop_mirror()
        chain.device, mirrors[row] = launch.request.device, &chain.mirror
    launch.chains, launch.request.mirrors = chains, mirrors
    claim_all(call, chains, rows // count if count else 1)
    try:
        return launch.run(call, operation)
    finally:
        release_all(chains)


cdef object sample_on_device(Call call, list chains, tuple shape, object draw):
    cdef Launch launch = call.launch
    cdef int64_t k = -1
    cdef Chain chain
    for chain in chains:
        chain.check_logprobs(call)
        k = max(k, chain.logprobs)
    if draw is not None:
        launch.request.draws = draws_of(call, None, None, None, draw)
    tokens = launch.tokens(shape)
    report = None if k < 0 else launch.report((len(chains),), k)
    launch_chains(call, chains, cuda.LK_OP_SAMPLE)
    for row, chain in enumerate(chains):
        chain.last_report, chain.unread = None, (report, row) if chain.logprobs >= 0 else None
    return tokens


cdef object read_report(Chain chain):
    """The report on a draw that was made on a device; None if its row was refused."""
    arrays, row = chain.unread
    drawn = c.lk_sampler_history(chain.idle()).tokens
    logprob, rank, ids, values = [to_host(array[row]) for array in arrays]
    if np.isnan(logprob):
        return None
    count = np.count_nonzero(ids[:chain.logprobs] >= 0)
    return (
        drawn.ids[drawn.count - 1], float(logprob), int(rank),
        ids[:count].tolist(), values[:count].tolist(),
    )
