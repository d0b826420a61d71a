"""What the gateway translates for OpenAI's, Anthropic's and Ollama's clients."""
