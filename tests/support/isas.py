from logitkit import kernels


def each_isa():
    """Yields once under every instruction set that this machine runs."""
    chosen = kernels.isa()
    try:
        for name in kernels.supported_isas():
            kernels.set_isa(name)
            yield name
    finally:
        kernels.set_isa(chosen)
