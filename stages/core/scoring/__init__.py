"""Measures of an export: KL divergence, WhoWhatBench, lm-eval and speed."""
