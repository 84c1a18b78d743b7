"""Opens stored and pretrained models, and starts a new run from their weights."""
