"""Reads users' sources and prompts, and deals them into parts."""
