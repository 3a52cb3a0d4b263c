"""The kernels for tensor-parallel engines, in which each rank holds a slice of the vocabulary.

Every rank of the group calls with its own logits and the id of their first column, and gets what
one process would get from the whole row. An error on one rank is raised on all.
"""

from logitkit.extras import needs_extra

with needs_extra("distributed"):
    from logitkit.distributed.functions import argmax, nll, sample, top_logprobs

__all__ = ["argmax", "nll", "sample", "top_logprobs"]
