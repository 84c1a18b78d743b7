import os
import re

import numpy as np
import pytest

from ds_lowrank import model
from ds_lowrank.errors import UserError
from ds_lowrank.reporting.comparison_plots import plot_sweep
from ds_lowrank.reporting.history import History
from ds_lowrank.reporting.inputs import read_inputs
from ds_lowrank.reporting.page import write_report
from ds_lowrank.reporting.run_plots import plot_memory
from ds_lowrank.reporting.series import MAX_BUCKETS, Series
from ds_lowrank.reporting.training_plots import plot_loss
from ds_lowrank.runs import schemas

CORRUPTIONS = {
    "empty": lambda text: "",
    "truncated": lambda text: text[:40],
    "another kind": lambda text: '{"train_batch_size": 8}\n',
    "not an object": lambda text: "[1]\n",
    "wrong types": lambda text: re.sub(r'"(world_size|tokens)": \d+', r'"\1": "many"', text),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("name", ["run/run.json", "run/metrics.jsonl", "profiles/tiny.json", "search/sweep.json"])
def test_corrupt_file_is_reported(name, corruption, make_run, make_profile, make_sweep, tmp_path):
    paths, file = [make_run(), make_profile(), make_sweep()], tmp_path / name
    file.write_text(CORRUPTIONS[corruption](file.read_text()))
    with pytest.raises(UserError, match=re.escape(str(file))):
        write_report(paths, tmp_path / "report.html")
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl"])
def test_oversized_record_is_rejected_unread(name, make_run, tmp_path):
    os.truncate((run := make_run()) / name, 1 << 36)
    with pytest.raises(UserError, match="64 MiB"):
        write_report([run], tmp_path / "report.html")


def test_missing_and_newer_records_are_rejected(make_run, make_profile, tmp_path):
    (run := make_run()).joinpath("metrics.jsonl").unlink()
    (newer := make_profile()).write_text(newer.read_text().replace('"format_version": 1', '"format_version": 2'))
    causes = {tmp_path / "no": "not exist", tmp_path: "is not a run", run: "metrics", newer: "Upgrade"}
    for path, cause in causes.items():
        with pytest.raises(UserError, match=f"{re.escape(str(path))}.*{cause}"):
            write_report([path], tmp_path / "report.html")


@pytest.mark.parametrize(
    "overrides", [{"step": 1}, {"betas": [[1.0] * 6]}, {"loss": float("inf")}, {"memory": {"peak_bytes": -1}}]
)
def test_invalid_step_record_is_rejected(overrides, make_run):
    with pytest.raises(UserError, match="corrupt"):
        History(make_run(step_overrides={3: overrides}))


def test_history_ignores_truncated_last_line(make_run):
    metrics = make_run() / "metrics.jsonl"
    metrics.write_text(metrics.read_text()[:-30])
    assert History(metrics.parent).last["step"] == 5


@pytest.mark.parametrize("row_count", [1, MAX_BUCKETS, MAX_BUCKETS + 1, 50_001])
def test_series_buckets_match_direct_computation(row_count):
    values, series = np.random.default_rng(0).normal(size=row_count), Series(["value"])
    values[7::11] = np.nan
    for value in values:
        series.add_row([None if np.isnan(value) else value])
    curve = series["value"]
    assert len(curve.mean) <= MAX_BUCKETS
    parts = [np.ma.masked_invalid(values[start : start + series.width]) for start in range(0, row_count, series.width)]
    for actual, reduce in zip(curve, (np.ma.mean, np.ma.min, np.ma.max), strict=True):
        np.testing.assert_allclose(actual, [np.ma.filled(reduce(part), np.nan) for part in parts])


def test_loss_plot_of_long_run_keeps_spike_and_skipped_step(make_run):
    run = History(make_run(steps=5000, step_overrides={3001: {"loss": 99.0}, 4001: {"skipped": True, "loss": None}}))
    (axes,) = plot_loss({"run": run}).axes
    assert max(len(line.get_xdata()) for line in axes.lines) <= MAX_BUCKETS
    assert axes.get_ylim()[1] >= 99
    (skipped,) = (x for line in axes.lines if line.get_marker() == "x" for x in line.get_xdata())
    assert skipped == pytest.approx(512 * 4001, abs=512 * run.steps.width)


def test_memory_plot_omits_stale_readings(make_run):
    lines = {line.get_label(): line for line in plot_memory("run", History(make_run())).axes[0].lines}
    assert lines["this run (measured)"].get_xydata().tolist() == [[1, 30], [2, 30]]
    assert lines["same model, checkpointed (traced)"].get_ydata().tolist() == [44] * 6


def test_sweep_plot_shows_front_and_budgets(make_sweep):
    (sweep,) = read_inputs([make_sweep()])
    lines = plot_sweep("search", sweep.record).axes[0].lines
    assert lines[0].get_xydata().tolist() == [[20, 100], [50, 300]]
    assert [line.get_xdata()[0] for line in lines if line.get_label() == "budget"] == [10, 60]


def test_schema_sites_equal_model_sites():
    assert schemas.SITES == model.SITES
