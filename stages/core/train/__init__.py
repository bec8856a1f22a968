"""The one training loop, its objectives, and what it can tune."""
