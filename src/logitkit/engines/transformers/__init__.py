"""The Engine for transformers."""

import transformers

from logitkit.extras import require_version

OLDEST = "5.17"
require_version("transformers", transformers.__version__, OLDEST)
