"""From rows of text and conversations to batches of tokens."""
