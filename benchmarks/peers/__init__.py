"""Roost beside llama-server's router, Ollama and Ray Serve multiplexing, under one memory cap."""
