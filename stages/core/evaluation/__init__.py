"""Scores, tasks and gates."""
