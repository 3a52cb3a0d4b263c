"""Checks on the private parts of transformers."""

import transformers
from transformers import GenerationMixin

from logitkit.hosts.hooks import Hooks
from logitkit.hosts.transformers import OLDEST

HOOKS = Hooks("transformers", transformers.__version__, f">={OLDEST},<6")

_OVERRIDDEN = {
    "_validate_generation_mode": ["generation_mode"],
    "_get_logits_processor": ["encoder_input_ids"],
    "_sample": ["input_ids", "logits_processor", "stopping_criteria", "generation_config"],
}


def require_hooks() -> None:
    for method, parameters in _OVERRIDDEN.items():
        HOOKS.require_parameters(GenerationMixin, method, parameters, only=False)
