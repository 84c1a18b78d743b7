import csv
import json

import pytest

from ds_lowrank.cli import main
from ds_lowrank.distributed.launcher import LocalLauncher
from ds_lowrank.errors import UserError
from ds_lowrank.planning.candidates import SearchContext
from ds_lowrank.planning.memory_model import Workload
from ds_lowrank.settings import TrialArguments
from ds_lowrank.tuning import sweep, trial
from tests.cli.support import find_processes, run_main_in_rank, wait_until
from tests.training.support import SMALL_MODEL, load_metrics

FLAGS = TrialArguments(set=SMALL_MODEL, seq_len=64, global_batch=8, steps=2, eval_tokens=9, device="cpu")


def create_sweep(directory, axes, budgets):
    return sweep.Sweep(SearchContext.from_flags(FLAGS), FLAGS, axes, budgets, directory)


def test_sweep_classifies_failures_and_continues(rank_pool, tmp_path, monkeypatch):
    def wait_for_trial(self, seconds, real=LocalLauncher.wait):
        """Time out the hanging trial as soon as it hangs."""
        if not (tmp_path / "trials" / "0003").exists() or (tmp_path / "trials" / "0004").exists():
            return real(self, seconds)
        wait_until((tmp_path / "trials" / "0003" / "port").exists)
        return real(self, 0.2)

    monkeypatch.setattr(trial, "WORKER", "tests.tuning.faulty_worker")
    monkeypatch.setattr(LocalLauncher, "wait", wait_for_trial)
    record = create_sweep(tmp_path, ("seed=1,2,3,4,-1",), [2**30]).run(None, lambda row: None)
    monkeypatch.undo()
    assert [row["status"] for row in record["trials"]] == ["crashed", "out of memory", "timed out", "fits", "refused"]
    assert "injected fault" in (tmp_path / record["trials"][0]["stderr"]).read_text()
    assert len({path.read_text() for path in tmp_path.glob("trials/*/port")}) == 4
    wait_until(lambda: not find_processes(tmp_path))

    best = tmp_path / record["best"][0]["ds_config"]
    assert rank_pool(1).run(run_main_in_rank, ["train", f"--deepspeed_config={best}", f"--output={tmp_path}/run"]) == 0
    actual = load_metrics(tmp_path / "run")[-1]["memory"]["peak_bytes"]
    assert actual == pytest.approx(record["trials"][3]["peak_bytes"], rel=0.01)


@pytest.fixture
def trial_calls(monkeypatch):
    """Mock trials: memory is 20% above the prediction, and speed rises with the micro-batch."""
    calls = []

    def run_trial(resolved_config, flags, directory):
        calls.append(directory.name)
        peak = round(1.2 * sweep.predict_memory(Workload.from_config(resolved_config)).peak_bytes)
        speed = 100 * resolved_config.micro_batch + resolved_config.zero_config.stage
        return {"status": "measured", "peak_bytes": peak, "tokens_per_second": speed}

    monkeypatch.setattr(sweep, "run_trial", run_trial)
    monkeypatch.setattr(sweep, "describe_hardware", lambda: "none")
    return calls


AXES = ("micro-batch=1,2,4,8", "zero_optimization.stage=0,2")


def test_sweep_prunes_by_prediction_and_selects_by_measurement(trial_calls, tmp_path):
    peaks = {size: [] for size in (1, 2, 4, 8)}
    for candidate in create_sweep(tmp_path, AXES, [1]).candidates:
        workload = Workload.from_config(candidate.resolved_config)
        peaks[workload.batch_size].append(sweep.predict_memory(workload).peak_bytes)
    record = create_sweep(tmp_path, AXES, [max(peaks[4]), round(1.2 * min(peaks[1]))]).run(8, lambda row: None)
    statuses = {row["changes"]["micro_batch"]: row["status"] for row in record["trials"]}
    assert statuses == {1: "fits", 2: "fits", 4: "over budget", 8: "pruned"}
    winners = [json.loads((tmp_path / best["ds_config"]).read_text()) for best in record["best"]]
    batch_sizes = [(winner["train_micro_batch_size_per_gpu"], winner["train_batch_size"]) for winner in winners]
    assert batch_sizes == [(1, 8), (2, 8)]
    front = [record["trials"][number - 1] for number in record["front"]]
    for name in ("needed_bytes", "tokens_per_second"):
        assert [row[name] for row in front] == sorted(row[name] for row in front)
    assert len(list(csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines()))) == 8


def test_interrupted_sweep_resumes(trial_calls, tmp_path):
    def raise_interrupt(row):
        if len(trial_calls) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        create_sweep(tmp_path, AXES, [2**30]).run(5, raise_interrupt)
    create_sweep(tmp_path, AXES, [2**30]).run(5, lambda row: None)
    assert len(trial_calls) == len(set(trial_calls)) == 5
    with pytest.raises(UserError, match="other settings"):
        create_sweep(tmp_path, AXES[:1], [2**30]).run(5, lambda row: None)


def test_csv_quotes_formulas(trial_calls, tmp_path):
    create_sweep(tmp_path, ("text-column==SUM(A1)",), [2**30]).run(1, lambda row: None)
    assert next(csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines()))["text_column"] == "'=SUM(A1)"


def test_sweep_rejects_misspelled_axis(tmp_path):
    with pytest.raises(UserError, match="Did you mean 'overlap_comm'"):
        create_sweep(tmp_path, ("zero_optimization.overlap_com=true,false",), [2**30])


def test_profile_measures_what_fits_and_traces_what_does_not(capfd, tmp_path):
    def run_profile(*argv):
        assert main(["profile", "--json", "--device", "cpu", "--output", str(tmp_path), *argv]) == 0
        return {row["variant"]: row for row in json.loads(capfd.readouterr().out)["rows"]}

    measured = run_profile(
        "--seq-len", "64", "--betas", "0.01", "0.05", "--variants", "lowrank", "published", "transformers"
    )
    for row in measured.values():
        assert (row["how"], row["tokens_per_second"] > 0) == ("measured", True)
        assert row["activation_bytes"] == pytest.approx(row["traced"]["activation_bytes"], rel=0.05)
    assert measured["lowrank"]["gradient_error"] < 1e-4 < measured["published"]["gradient_error"]
    traced = run_profile("--model", "crnet-13b", "--variants", "lowrank")["lowrank"]
    assert (traced["how"], traced["tokens_per_second"]) == ("traced by shapes", None)
    assert len(list(tmp_path.glob("*.json"))) == 2
