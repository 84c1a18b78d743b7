"""Every later release must read what a release stored. Never regenerate the directories here.

`version-2` is of 0.3.0. Its export lacks the model's source files, which never run where this package is imported.
"""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from ds_lowrank.cli import main
from ds_lowrank.optim import newton_schulz
from tests.cli.support import read_step_records, run_main_in_rank

TRAIN = ["train", "--deepspeed_config", "ds_config.json", "--output"]


@pytest.fixture(params=sorted(Path(__file__).parent.glob("version-*")), ids=os.path.basename)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(directory := shutil.copytree(request.param, tmp_path / "stored"))
    return directory


def read_curve(run):
    steps = read_step_records(run)
    return [*(step[name] for step in steps for name in ("loss", "grad_norm", "lr")), steps[-1]["validation"]["loss"]]


@pytest.mark.untraced
@pytest.mark.parametrize("output", ["run", "new"])
def test_resumed_and_new_runs_reproduce_stored_curve(rank_pool, stored, output):
    """`run` has the metrics of four steps and the checkpoint of the second."""
    expected = read_curve(stored / "run")
    flags = ["--no-whole-files"] if output == "new" else []
    assert rank_pool(1).run(run_main_in_rank, [*TRAIN, output, *flags], stored) == 0
    assert (stored / output / "checkpoints" / "step-000000004").exists()
    assert read_curve(stored / output) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("repeats_command", [True, False], ids=["its old command", "--output alone"])
def test_resume_of_0_2_0_run_keeps_its_settings(rank_pool, tmp_path, repeats_command):
    """That run read one document per line, with the default batch size, ds_config and most model fields."""
    directory = shutil.copytree(Path(__file__).parent / "release-0.2.0", tmp_path / "stored")
    expected, before = read_curve(directory / "run"), json.loads((directory / "run/run.json").read_text())
    argv = (directory / "command.txt").read_text().split() if repeats_command else ["train", "--output", "run"]
    assert rank_pool(1).run(run_main_in_rank, argv, directory) == 0
    assert read_curve(directory / "run") == pytest.approx(expected, rel=1e-4)
    after = json.loads((directory / "run/run.json").read_text())
    assert [change for change in after["changes"] if not change["setting"].startswith("versions.")] == []
    assert before["model"].items() <= after["model"].items()


def resume_muon_run(directory):
    """Resume with fp32 matmuls, as on the CPU that wrote the run."""
    with patch.object(newton_schulz, "get_matmul_dtype", lambda _device: torch.float32):
        return run_main_in_rank(["train", "--output", "muon-run"], directory)


@pytest.mark.untraced
def test_resume_of_0_3_0_muon_run_reproduces_curve(rank_pool, tmp_path):
    directory = shutil.copytree(Path(__file__).parent / "version-2", tmp_path / "stored")
    expected = read_curve(directory / "muon-run")
    assert rank_pool(1).run(resume_muon_run, directory) == 0
    assert (directory / "muon-run/checkpoints/step-000000004").exists()
    assert read_curve(directory / "muon-run") == pytest.approx(expected, rel=2e-3)  # its updates are rounded to bf16


def test_eval_of_stored_export_matches_validation_loss(stored, capfd):
    assert main(["eval", "model", "--data", "tokens", "--seq-len", "16", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["loss"] == pytest.approx(read_curve(stored / "run")[-1], rel=1e-5)


def test_sweep_and_report_read_stored_records(stored):
    sweep = "sweep --deepspeed_config ds_config.json --budget 1GiB --axis recompute=lowrank --device cpu --output sweep"
    assert main(sweep.split()) == 0
    assert sorted(path.stem for path in stored.glob("sweep/[bt]*")) == ["best-1GiB"]  # and no trial ran again
    assert main(["report", "run", "profile.json", "sweep"]) == 0
    (trial,) = json.loads((stored / "sweep/sweep.json").read_text())["trials"]
    assert f"{trial['tokens_per_second']:,.0f}" in (stored / "report.html").read_text(encoding="utf-8")
