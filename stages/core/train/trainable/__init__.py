"""What the loop can tune. Each module holds one `Parametrization`."""
