"""A call that skips Dynamo's guards matches the plain function."""

import random

import torch

from ds_lowrank.recompute.compiled import CompiledFunction


def scale_and_add(total, values, weight, scale):
    scaled = values * scale if weight is None else values * weight * scale
    total.add_(scaled)
    return scaled.sum(-1), None, total


def test_direct_calls_follow_shapes_strides_and_constants(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_examples, **_options: graph)
    compiled, rng, guarded_calls = CompiledFunction(scale_and_add, lambda _seconds: None), random.Random(0), []
    guarded = compiled._run_checked
    compiled._run_checked = lambda arguments: guarded_calls.append(1) or guarded(arguments)
    seen = set()
    for _ in range(60):
        row_count, strided, weighted, scale = case = tuple(map(rng.choice, ((3, 5), (0, 1), (0, 1), (0.5, 2.0))))
        seen.add(case)
        values, total = (
            torch.randn(row_count, 8)[:, :4] if strided else torch.randn(row_count, 4),
            torch.randn(row_count, 4),
        )
        weight = torch.randn(4) if weighted else None
        expected = scale_and_add(total.clone(), values, weight, scale)
        torch.testing.assert_close(compiled(total, values, weight, scale), expected)
        torch.testing.assert_close(total, expected[2])
    assert len(guarded_calls) == len(seen)
