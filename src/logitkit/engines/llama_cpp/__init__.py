"""The Engine for llama.cpp, through llama-cpp-python."""
