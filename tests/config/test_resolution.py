"""The order of precedence, the purity of `resolve_config`, stored origins, and the settings at a stored step."""

import json
import random
from pathlib import Path

import pytest

from ds_lowrank.config.merge import merge_config, merge_settings
from ds_lowrank.config.resolve import resolve_config
from ds_lowrank.runs.record import flatten_settings, read_run
from ds_lowrank.settings import JobConfig
from ds_lowrank.settings.config_tree import Origin, OriginKind
from tests.config.test_ds_config import ALL_AUTO
from tests.support import make_tiny_config
from tests.training.support import call_train, run_train


def test_merge_settings_takes_each_value_from_the_highest_layer():
    generator, layer_names = random.Random(0), ("defaults", "stored", "file", "flags")
    for _ in range(30):
        present = [index for index in range(4) if generator.random() < 0.5]
        job = merge_settings(**{layer_names[index]: {"seed": index + 1, "set": [f"a={index}"]} for index in present})
        assert job.seed == max(present, default=-1) + 1
        assert job.set == tuple(f"a={index}" for index in present)


def test_merge_settings_keeps_the_last_of_repeated_assignments():
    job = merge_settings(stored={"set": ["rank=4", "rank=8"]}, flags={"set": ["rank=4"]})
    assert job.set == ("rank=8", "rank=4")


def test_resolve_config_does_not_modify_its_arguments():
    merged, model = merge_config(JobConfig(lr=0.01, steps=20), ALL_AUTO), make_tiny_config()

    def serialize_arguments():
        return json.dumps([merged.config.with_origins(), merged.config.notes, merged.user_config, model.to_dict()])

    expected = serialize_arguments()
    resolved = resolve_config(merged, model, 8, "cuda")
    assert serialize_arguments() == expected
    assert resolved.config.values != merged.config.values


@pytest.mark.parametrize(
    ("stored", "kind", "replaced_auto"),
    [
        ("ds_config", OriginKind.FILE, False),
        ("--lr", OriginKind.FLAG, False),
        ("auto: --steps", OriginKind.FLAG, True),
        ("default", OriginKind.DEFAULT, False),
        ("for this layout", OriginKind.LAYOUT, False),
        ("auto: for this layout", OriginKind.LAYOUT, True),
        ("needs no compiler", OriginKind.DERIVED, False),
    ],
)
def test_origin_parses_the_strings_of_released_versions(stored, kind, replaced_auto):
    origin = Origin.from_string(stored)
    assert (origin.kind, origin.replaced_auto, str(origin)) == (kind, replaced_auto, stored)


def test_read_run_migrates_version_1():
    record = read_run(Path(__file__).parents[1] / "stored/version-1/run")
    assert (record["changes"], record["started_from"], record["has_saved"]) == ([], None, True)
    assert (record["settings"]["reading_version"], record["settings"]["whole_files"]) == (1, False)


@pytest.mark.untraced
def test_read_run_returns_the_settings_of_each_step(rank_pool, tmp_path):
    rank_pool(1).run(run_train, tmp_path, steps=2, lr=0.01)
    expected = [flatten_settings(read_run(tmp_path))] * 2
    for flags in (
        {"steps": 3, "lr": 0.001, "global_batch": 8, "lr_factor": 1},
        {"steps": 4, "lr": 0.1, "zero_stage": 3},
    ):
        assert "Finished" in rank_pool(1).run(call_train, tmp_path, **flags)
        expected.append(flatten_settings(read_run(tmp_path)))
    for step, settings in enumerate(expected, 1):
        actual = flatten_settings(read_run(tmp_path, step))
        assert {key: actual[key] for key in settings} == settings
    assert read_run(tmp_path, 2)["settings"]["lr"] is None  # or the latest flag would override the restored value
