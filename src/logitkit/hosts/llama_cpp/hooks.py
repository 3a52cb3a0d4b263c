"""Checks on the private parts of llama-cpp-python."""

import llama_cpp

from logitkit.hosts.hooks import Hooks
from logitkit.hosts.llama_cpp.native import OLDEST

_HOOKS = Hooks("llama-cpp-python", llama_cpp.__version__, f">={OLDEST},<0.4")
require, require_parameters = _HOOKS.require, _HOOKS.require_parameters
