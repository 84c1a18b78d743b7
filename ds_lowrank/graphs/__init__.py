"""Replays a micro-batch as two CUDA graphs, so that Python does not issue its thousands of kernels again."""
