"""Measurements of speed and memory. Run each as `python -m benchmarks.NAME`."""

import stages  # noqa: F401  (switches telemetry off)
