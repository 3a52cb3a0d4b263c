# The instruction set and the threads.
from logitkit.kernels cimport _c as c


def isa():
    """The instruction set in use: "avx512", "avx2", "neon" or "generic"."""
    return c.lk_isa().decode()


def supported_isas():
    """The instruction sets that this build can run on this CPU, best first."""
    names = []
    while c.lk_supported_isa(len(names)):
        names.append(c.lk_supported_isa(len(names)).decode())
    return tuple(names)


def set_isa(str name not None):
    if name not in supported_isas():
        raise ValueError(
            f"LOGITKIT_ISA must be one of {', '.join(supported_isas())} on this CPU, got {name!r}"
        )
    c.lk_set_isa(name.encode())


def set_num_threads(count):
    """The most threads that one batch uses. None restores the cores that this process may use."""
    c.lk_set_num_threads(0 if count is None else integer(count, "count", 1, c.LK_MAX_THREADS))


def get_num_threads():
    """The most threads that one batch uses."""
    return c.lk_num_threads()


def usable_cores():
    """The cores of this process's affinity mask, within any cgroup CPU quota."""
    return c.lk_usable_cores()
