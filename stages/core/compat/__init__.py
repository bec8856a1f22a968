"""Keeps the Python names of earlier releases working. Nothing in the pipeline itself uses them."""
