"""logitkit as the sampler of transformers' `generate`."""

import logitkit.engines.transformers  # noqa: F401 (it checks the version)
