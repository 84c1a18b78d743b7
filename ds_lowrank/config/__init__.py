"""Merges a ds_config with the settings, and resolves them into the config that DeepSpeed receives."""
