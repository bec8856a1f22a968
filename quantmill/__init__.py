"""The `quantmill` command."""
