"""Adapters that run llama.cpp, llama-cpp-python and vLLM behind one interface. No Ray."""
