"""GGUF files for llama.cpp: their grids, the choice among those, and the files themselves."""
