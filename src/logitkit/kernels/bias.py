"""Adding bans to a caller's `logit_bias`."""

import math
from collections.abc import Collection, Mapping
from typing import Any


def with_bans(logit_bias: Any, tokens: Collection[int]) -> Any:
    """For one mapping, or one for each row. The kernels name a value of any other type."""
    if not tokens:
        return logit_bias
    if isinstance(logit_bias, list | tuple):
        return [with_bans(each, tokens) for each in logit_bias]
    if isinstance(logit_bias, Mapping | None):
        return {**(logit_bias or {}), **dict.fromkeys(tokens, -math.inf)}
    return logit_bias
