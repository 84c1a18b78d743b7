"""Lets tools that cannot `import ds_lowrank` first load this model, with trust_remote_code."""

from ds_lowrank import LowRankConfig, LowRankForCausalLM  # noqa: F401
