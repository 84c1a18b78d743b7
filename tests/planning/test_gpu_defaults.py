from dataclasses import replace

import pytest

from ds_lowrank.config.ds_config import MICRO_BATCH_KEY
from ds_lowrank.config.merge import merge_config
from ds_lowrank.planning import search
from ds_lowrank.planning.gpu_specs import GpuSpec
from ds_lowrank.planning.memory_requirements import estimate_required_bytes
from ds_lowrank.planning.search import select_gpu_defaults
from ds_lowrank.settings import PlanArguments
from tests.planning.support import create_context

JOB = {"model": "crnet-60m", "set": ("num_hidden_layers=8", "vocab_size=1000"), "seq_len": 256, "card": "h100"}


def resolve_defaults(memory=None, **flags):
    context = create_context(**JOB | flags)
    context = replace(context, gpu=GpuSpec("h100", memory)) if memory else context
    return context.resolve_config(select_gpu_defaults(context))


def test_micro_batch_grows_while_faster_and_within_memory():
    job = {"model": "crnet-1b", "global_batch": 4096, "world_size": 2}  # a narrow model gains from every doubling
    unconstrained = resolve_defaults(**job)
    assert (unconstrained.global_batch, 32 <= unconstrained.micro_batch < 2048) == (4096, True)
    constrained = resolve_defaults(estimate_required_bytes(unconstrained) - 1, **job)
    assert (constrained.global_batch, constrained.micro_batch) == (4096, unconstrained.micro_batch // 2)


def test_default_global_batch_is_kept_when_micro_batch_shrinks():
    default = resolve_defaults()
    constrained = resolve_defaults(estimate_required_bytes(default) - 1)
    assert (default.micro_batch, default.global_batch) == (8, 8)
    assert (constrained.micro_batch, constrained.global_batch) == (4, 8)


@pytest.mark.parametrize("user_config", [{MICRO_BATCH_KEY: 2}, {"gradient_accumulation_steps": 256}], ids=str)
def test_explicit_batch_settings_are_kept(user_config):
    context = create_context(**JOB, global_batch=512)
    assert select_gpu_defaults(replace(context, user_config=user_config)) == {}
    assert resolve_defaults(global_batch=512, micro_batch=2).micro_batch == 2


def test_train_selects_same_micro_batch_as_plan(monkeypatch):
    monkeypatch.setattr(search, "_find_smallest_gpu", lambda: GpuSpec.from_name("h100"))
    expected = resolve_defaults(global_batch=4096, world_size=2)
    actual = search.plan_config(merge_config(PlanArguments(**JOB, global_batch=4096)), expected.model, 2, "cuda")
    assert actual.micro_batch == expected.micro_batch
    assert str(actual.config.origins[MICRO_BATCH_KEY]) == "chosen for this card"


def test_default_stage_on_several_gpus_allows_graphs_where_it_fits():
    zero_config = resolve_defaults(world_size=4, micro_batch=2).zero_config
    assert (zero_config.stage, zero_config.graphs, zero_config.overlap) == (1, True, False)
    too_small = estimate_required_bytes(resolve_defaults(world_size=4, micro_batch=2)) - 1
    for flags in ({"memory": too_small}, {"cuda_graphs": False}, {"deepspeed_config": "zero2"}, {"zero_stage": 2}):
        zero_config = resolve_defaults(world_size=4, micro_batch=2, **flags).zero_config
        assert (zero_config.stage, zero_config.graphs) == (2, False)


def test_default_stage_prints_no_override_note(monkeypatch):
    monkeypatch.setattr(search, "_find_smallest_gpu", lambda: GpuSpec.from_name("h100"))
    flags, profiled = PlanArguments(**JOB, micro_batch=2), resolve_defaults(world_size=4, micro_batch=2)
    trained = search.plan_config(merge_config(flags, flags.deepspeed_config), profiled.model, 4, "cuda")
    assert [(config.zero_config.stage, config.config.notes) for config in (trained, profiled)] == [(1, ()), (1, ())]
    overridden = create_context(deepspeed_config="zero2").resolve_config({"zero_optimization.stage": 1})
    assert "stage is 1 (chosen), not 2" in overridden.config.notes[0]
