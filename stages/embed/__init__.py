"""The embedding recipe's stages. DVC runs each as `python -m stages.embed.NAME`."""
