"""compressed-tensors checkpoints, for vLLM and Transformers."""
