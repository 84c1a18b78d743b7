"""What CUDA requires of a capture, checked where the emulator cannot: it has only one device and no memory pool."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch

from ds_lowrank import set_recompute
from ds_lowrank.graphs import micro_batch
from ds_lowrank.graphs.gradient_sums import GradientSums
from ds_lowrank.graphs.runner import GraphRunner
from ds_lowrank.model import SITES
from ds_lowrank.recompute.guard import ReplaySchedule
from tests.support import OperatorRecorder, make_tiny_model, make_token_ids


@pytest.mark.parametrize(
    ("mode", "fields"),
    [
        ("lowrank", {"family": "olmo", "z_loss": 0.01}),
        ("lowrank", {"projection": "cola", "tie_word_embeddings": True}),
        ("none", {"family": "qwen3"}),
    ],
)
def test_micro_batch_copies_nothing_from_host(mode, fields, monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_device: False)  # autocast has no meta device
    monkeypatch.setattr(torch, "autocast", lambda *_arguments, **_keywords: nullcontext())
    model = make_tiny_model(**fields).to("meta", torch.bfloat16).train()
    set_recompute(model, mode, tile_tokens=64, compile=False)
    ids, one = make_token_ids().to("meta"), torch.ones((), device="meta")
    keywords = {"input_ids": ids, "labels": ids, "num_items_in_batch": one}
    trace = micro_batch._Trace(model, keywords, lambda _parameter, gradient: gradient)
    schedule = ReplaySchedule({(site, 1): 0 for site in SITES}, {0, 3})
    with OperatorRecorder() as recorder:
        trace.run_forward()
        trace.run_backward(one, schedule)
    assert recorder.device_types == {"meta"}
    assert trace.gradients.keys() == set(model.parameters())


def test_release_frees_graphs_without_garbage_collection():
    model, ids = make_tiny_model(0.1).train(), make_token_ids()
    sums = GradientSums(model.parameters(), torch.float32, accumulating=False)
    runner = GraphRunner(model, sums)
    gc.disable()
    try:
        loss = runner.replay_forward((ids,), {"labels": ids}, step=0).loss
        loss.backward()
        trace = runner._graphs._trace
        references = [weakref.ref(value) for value in (runner._graphs, trace, trace.loss, *trace.gradients.values())]
        del trace
        sums.clear_sums()
        runner.release_graphs()
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()
