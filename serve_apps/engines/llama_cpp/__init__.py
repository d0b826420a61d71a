"""llama.cpp's own server: embedded from the xllamacpp wheel, or a binary that the user names."""
