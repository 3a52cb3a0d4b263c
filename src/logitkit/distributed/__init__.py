"""The kernels for tensor-parallel engines, in which each rank holds a slice of the vocabulary.

Every rank of the group calls with its own logits and the id of their first column, and gets what
one process would get from the whole row. An error on one rank is raised on all.

All functions take a process `group`. Shards may be unaligned, empty or wholly masked. Of `mask` and
`logit_bias`, a rank uses only its own ids. A rank that dies or never calls is left to the group's
timeout.

Each rank sends 6 to 9 float64 for each row, and 3 more for each of a top-k's tokens, in one round.
Top-p or min-p without top-k takes about 2 + ln(1 / top_p) rounds on a flat row.
"""

from logitkit.extras import needs_extra

with needs_extra("distributed"):
    from logitkit.distributed.functions import argmax, nll, sample, top_logprobs

__all__ = ["argmax", "nll", "sample", "top_logprobs"]
