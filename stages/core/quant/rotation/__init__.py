"""Rotations that precede the rounding: random ones, and SpinQuant's."""
