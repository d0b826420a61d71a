"""The llama.cpp engine: llama-server as a binary, or embedded in the xllamacpp wheel."""
