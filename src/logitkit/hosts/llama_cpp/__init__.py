"""llama.cpp as a host, through llama-cpp-python."""
