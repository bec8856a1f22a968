"""From users' files to rows of text and conversations."""
