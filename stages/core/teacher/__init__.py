"""The cache of the teacher's hidden states."""
