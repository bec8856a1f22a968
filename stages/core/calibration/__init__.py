"""What the rounding is calibrated on, and how much of it a model needs."""
