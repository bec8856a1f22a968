"""The report, the model cards and the comparison of experiments."""
