"""Loads a Transformers model, finds its blocks and head, and generates with it."""
