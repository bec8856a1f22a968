"""Readers for users' files: text, CSV, JSON, YAML and Parquet."""
