"""Weight quantization: round-to-nearest, AWQ and GPTQ, and the artifact that holds the result."""
