"""The sizes that every engine starts from."""

DEFAULT_N_CTX = 4096
DEFAULT_N_BATCH = 512
DEFAULT_SEQUENCES = 64
DEFAULT_CONTEXTS = 4
"""The default cache holds so many full contexts."""
MAX_BATCH = 16384


def check_batch(n_batch: int, max_sequences: int) -> None:
    if n_batch < max_sequences:
        raise ValueError(f"n_batch must be at least max_sequences ({max_sequences}), got {n_batch}")
