"""Safetensors to GGUF, for the forms of model that the tests hold against transformers."""
