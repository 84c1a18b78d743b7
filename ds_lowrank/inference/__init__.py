"""Evaluation, generation and the analysis of activations."""
