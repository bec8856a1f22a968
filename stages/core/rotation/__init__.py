"""Rotations of the residual stream before quantization (SpinQuant)."""
