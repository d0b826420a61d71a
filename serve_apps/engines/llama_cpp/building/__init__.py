"""Compiles llama-server for this machine, with a C++ compiler and packages from PyPI."""
