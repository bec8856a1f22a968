"""Ranks, their collectives, and FSDP."""
