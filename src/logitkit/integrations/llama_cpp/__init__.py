"""logitkit as the sampler of a llama-cpp-python `Llama`."""
