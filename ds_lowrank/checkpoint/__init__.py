"""Checkpoints that do not depend on the ZeRO stage or the number of ranks."""
