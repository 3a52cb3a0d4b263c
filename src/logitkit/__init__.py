"""Fast, reproducible kernels that turn LLM logits into tokens."""

import lazy_loader

from logitkit import kernels  # noqa: F401 (a bad LOGITKIT_ISA or build raises at import)

__version__ = "0.3.0"

# The names in __init__.pyi are imported on first use, so that the kernels alone start quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("distributed")  # It needs torch, which `import *` must not.
