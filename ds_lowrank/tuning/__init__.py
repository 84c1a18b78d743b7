"""Measured trials: `profile` compares variants, and `sweep` searches settings."""
