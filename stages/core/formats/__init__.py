"""Each format's grids, limits, writer and runtime."""
