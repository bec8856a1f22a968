"""GPTQ aimed at the KL divergence of the whole model."""
