"""The private parts of transformers that an attached model relies on."""

import transformers

from logitkit.engines.transformers import OLDEST
from logitkit.integrations.private_api import PrivateApi

API = PrivateApi("transformers", transformers.__version__, OLDEST, "5.27.1")
_OVERRIDDEN = {
    "_validate_generation_mode": ["generation_mode"],
    "_get_logits_processor": ["encoder_input_ids"],
    "_sample": ["input_ids", "logits_processor", "stopping_criteria", "generation_config"],
}


def check_private_api() -> None:
    for method, parameters in _OVERRIDDEN.items():
        API.require_parameters(transformers.GenerationMixin, method, parameters, only=False)
