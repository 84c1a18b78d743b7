"""A trial's batches and warnings, and the configuration of a profile's variants."""

import logging

import numpy as np
import torch

from ds_lowrank.data.documents import get_document_lengths
from ds_lowrank.optim.factory import get_optimizer_factory
from ds_lowrank.planning.variants import HF_BASELINES, apply_variant, select_variants
from ds_lowrank.tuning.profile import resolve_variant
from ds_lowrank.tuning.trial_worker import WarningRecorder, draw_batch
from tests.planning.support import create_context

JOB = {"model": "crnet-1b", "card": "h100", "micro_batch": 16, "seq_len": 1024}


def test_masked_batches_have_new_document_lengths_in_each_step():
    generator, resolved_config = np.random.default_rng(0), create_context(**JOB, mask_documents=True).resolve_config()
    steps = [np.concatenate(get_document_lengths(*draw_batch(generator, resolved_config, 16))) for _ in range(20)]
    assert len(set(map(tuple, steps))) == 20
    assert len({len(lengths) for lengths in steps}) > 5
    assert 250 < np.mean(np.concatenate(steps)) < 550


def test_default_variants_include_full_rank_with_graphs_and_fused_adamw():
    context = create_context(**JOB, optimizer="adamw")
    variants = select_variants(context.resolve_config(), ())
    assert {"full-rank-none", "full-rank-checkpoint", "transformers", "transformers-compiled"} <= set(variants)
    for variant in variants:
        resolved_config = apply_variant(variant, resolve_variant(variant, context, {}))
        assert resolved_config.zero_config.graphs == (variant not in HF_BASELINES)
        assert get_optimizer_factory(resolved_config.config)([torch.zeros(1)]).defaults["fused"]


def test_recorder_keeps_fallbacks_and_omits_progress(monkeypatch):
    monkeypatch.setattr(logging.getLogger("ds_lowrank"), "handlers", [])
    recorder = WarningRecorder()
    for message in ("Compiling the fused kernels.", "It runs unfused.", "It runs unfused.", "Compiled loss in 3 s."):
        logging.getLogger("ds_lowrank.recompute.fusion").warning(message)
    assert recorder.messages == ["It runs unfused."]
