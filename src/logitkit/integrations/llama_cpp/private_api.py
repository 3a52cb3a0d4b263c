"""The private parts of llama-cpp-python that an attached `Llama` relies on."""

import llama_cpp
from llama_cpp import Llama

from logitkit.engines.llama_cpp.native import OLDEST
from logitkit.integrations.llama_cpp.arguments import COMPLETION_ARGUMENTS, SAMPLER_ARGUMENTS
from logitkit.integrations.private_api import PrivateApi

API = PrivateApi("llama-cpp-python", llama_cpp.__version__, OLDEST, "0.3.38")


def check_private_api(llm: Llama) -> None:
    API.require_parameters(Llama, "_init_sampler", SAMPLER_ARGUMENTS, only=True)
    API.require_parameters(Llama, "_create_completion", COMPLETION_ARGUMENTS, only=True)
    API.require(llm, "_sampler", "_seed", "_requires_eval", "_n_vocab", "_model", "_ctx")
    API.require(llm, "_logits_all", "_batch", "_chat_handlers")
    API.require_parameters(type(llm._batch), "set_batch", ["logits_all"], only=False)
    API.require(llm._model, "model")
    API.require(llm._ctx, "ctx")
