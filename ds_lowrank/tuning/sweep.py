"""The `sweep` subcommand. The planner prunes and sorts the candidates, and trials select the best for each budget."""

import csv
import io
import itertools
import json
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ds_lowrank.config.merge import parse_assignments
from ds_lowrank.config.resolve import ResolvedConfig
from ds_lowrank.errors import UserError
from ds_lowrank.planning.candidates import SearchContext, summarize_config, to_ds_config
from ds_lowrank.planning.memory_model import Workload, estimate_min_bytes, predict_memory
from ds_lowrank.planning.memory_requirements import add_memory_overhead
from ds_lowrank.planning.search import iter_candidates
from ds_lowrank.planning.step_time import estimate_step_seconds
from ds_lowrank.runs.record import SWEEP_FILE, SWEEP_VERSION
from ds_lowrank.settings import JobConfig, TrialArguments
from ds_lowrank.storage import check_writable, read_record, write_record, write_text
from ds_lowrank.tuning.profile import describe_hardware
from ds_lowrank.tuning.trial import MEASURED, STDERR_FILE, run_trial

FITS, OVER_BUDGET, PRUNED, REJECTED, NOT_TRIED = "fits", "over budget", "pruned", "refused", "not tried"
_MAX_CANDIDATES = 10_000
_LEGACY_DEFAULTS = {"tile_tokens": 4096, "whole_files": False}
_BUDGET_TOLERANCE = 1.05  # a prediction this far over a budget still gets its trial
_EXPLORATION_BONUS = 0.02  # in log tokens/s, for each value of an axis that no trial has had


def build_grid(context: SearchContext, axes: tuple[str, ...]) -> list[dict[str, Any]]:
    """Return each combination of `axes`, or the planner's candidates. Only an axis varies the global batch."""
    if not axes:
        return list(iter_candidates(context, context.resolve_config().global_batch))
    values: dict[str, list[Any]] = {}
    for axis in axes:
        key, _, texts = axis.partition("=")
        if (setting := key.lstrip("-").replace("-", "_")) in JobConfig.model_fields:
            key = setting
        if key in values or key in ("budget", "deepspeed_config"):
            raise UserError(f"--axis {key} is given twice, or is not allowed as an axis.")
        parsed = (parse_assignments((f"{key}={text.strip()}",), "--axis")[key] for text in texts.split(","))
        values[key] = list({json.dumps(value): value for value in parsed}.values())
    if (count := math.prod(map(len, values.values()))) > _MAX_CANDIDATES:
        raise UserError(f"--axis gives {count:,} combinations, above a sweep's limit of {_MAX_CANDIDATES:,}.")
    micro_batches = values.get("micro_batch", values.get("train_micro_batch_size_per_gpu", []))
    sizes = [size for size in micro_batches if type(size) is int and size > 0]
    global_batch_axes = {"global_batch", "train_batch_size", "gradient_accumulation_steps"} & set(values)
    fixed = {}
    if sizes and not context.job.global_batch and not global_batch_axes:
        fixed["global_batch"] = math.lcm(context.resolve_config().global_batch, math.lcm(*sizes) * context.world_size)
    return [fixed | dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]


@dataclass
class _Candidate:
    row: dict[str, Any]
    resolved_config: ResolvedConfig | None = None
    predicted_log_speed: float = 0.0  # log of tokens/s

    def list_axis_values(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.row["changes"].items()]

    def can_fit(self, budget: int) -> bool:
        if self.resolved_config is None:
            return False
        workload, limit = Workload.from_config(self.resolved_config), budget * _BUDGET_TOLERANCE**2
        if add_memory_overhead(estimate_min_bytes(workload), workload.zero_config) > limit:
            return False
        if self.row["predicted_peak_bytes"] is None:
            self.row["predicted_peak_bytes"] = predict_memory(workload).peak_bytes
        return add_memory_overhead(self.row["predicted_peak_bytes"], workload.zero_config) <= limit


class Sweep:
    """A resumable search over `axes` (KEY=A,B,C) for `budgets` in bytes, stored in `directory`."""

    def __init__(
        self, context: SearchContext, flags: TrialArguments, axes: tuple[str, ...], budgets: list[int], directory: Path
    ) -> None:
        self.context, self.flags, self.budgets, self.directory = context, flags, sorted(set(budgets)), directory
        self.candidates = list(itertools.starmap(self._create_candidate, enumerate(build_grid(context, axes), 1)))
        if not any(candidate.resolved_config for candidate in self.candidates):
            raise UserError(f"No combination can run. {self.candidates[0].row['error']}")
        job = context.job.model_dump(mode="json")
        search_space = [job, context.user_config, context.world_size, context.device, axes, flags.betas]
        self.search_space, self.hardware = json.loads(json.dumps(search_space)), describe_hardware()

    def _create_candidate(self, number: int, changes: dict[str, Any]) -> _Candidate:
        row = {"number": number, "changes": changes, "status": NOT_TRIED, "predicted_peak_bytes": None}
        try:
            resolved_config = self.context.resolve_config(changes)
        except UserError as error:
            return _Candidate(row | {"status": REJECTED, "error": str(error)})
        step_tokens = resolved_config.global_batch * resolved_config.job.seq_len
        speed = step_tokens / estimate_step_seconds(resolved_config, self.context.gpu)
        return _Candidate(row | {"settings": summarize_config(resolved_config)}, resolved_config, math.log(speed))

    def run(self, max_trials: int | None, on_trial: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
        """Cycle through the budgets until `max_trials` trials fit, and return the content of sweep.json."""
        max_trials = max_trials or max(4, len(self.budgets), len(self.candidates) // 4)
        names = {path.name for path in self.directory.iterdir()} if self.directory.exists() else set()
        if names - {"sweep.lock"} and SWEEP_FILE not in names:
            raise UserError(f"--output {self.directory} exists and is not a sweep. Choose a new or empty directory.")
        check_writable(self.directory)
        try:
            with FileLock(self.directory / "sweep.lock", timeout=0):
                self._restore_trials()
                self._save_results()
                while (fit_count := len(self._filter_by_status(FITS))) < max_trials:
                    start = fit_count % len(self.budgets)
                    options = map(self._select_candidate, self.budgets[start:] + self.budgets[:start])
                    if (candidate := next(filter(None, options), None)) is None:
                        break
                    self._run_candidate(candidate)
                    self._save_results()
                    on_trial(candidate.row)
                for candidate in self._filter_by_status(NOT_TRIED):
                    if not candidate.can_fit(self.budgets[-1]):
                        candidate.row["status"] = PRUNED
                return self._save_results()
        except Timeout:
            raise UserError(f"Another sweep is using {self.directory}.") from None

    def _filter_by_status(self, status: str) -> list[_Candidate]:
        return [candidate for candidate in self.candidates if candidate.row["status"] == status]

    def _restore_trials(self) -> None:
        if (self.directory / SWEEP_FILE).exists():
            stored = read_record(self.directory / SWEEP_FILE, "sweep", SWEEP_VERSION)
            match search_space := stored.get("question"):
                case [dict(job), *rest]:  # settings added since that release get their defaults
                    search_space = [JobConfig().model_dump(mode="json") | self._drop_legacy_defaults(job), *rest]
            if search_space != self.search_space:
                raise UserError(f"{self.directory} contains a sweep with other settings. Choose another --output.")
            for candidate, row in zip(self.candidates, stored["trials"], strict=True):
                if "stderr" in row:
                    candidate.row = self._apply_budget(row)

    def _drop_legacy_defaults(self, job: dict[str, Any]) -> dict[str, Any]:
        """Omit the defaults of 0.2.0 from the stored `job`, so that its original command still resumes it."""
        legacy = {} if "reading_version" in job else _LEGACY_DEFAULTS
        moved = {name for name in legacy.keys() - self.context.job.model_fields_set if job.get(name) == legacy[name]}
        return {name: value for name, value in job.items() if name not in moved}

    def _select_candidate(self, budget: int) -> _Candidate | None:
        """Return the best untried candidate for `budget`: by predicted speed plus the residuals of its axis values."""
        timed = [candidate for candidate in self.candidates if "tokens_per_second" in candidate.row]
        errors = [math.log(candidate.row["tokens_per_second"]) - candidate.predicted_log_speed for candidate in timed]
        residuals: dict[str, list[float]] = {}
        for candidate, error in zip(timed, errors, strict=True):
            for value in candidate.list_axis_values():
                residuals.setdefault(value, []).append(error - statistics.fmean(errors))
        corrections = {value: sum(samples) / (len(samples) + 1) for value, samples in residuals.items()}

        def score_candidate(candidate: _Candidate) -> float:
            correction = sum(corrections.get(value, _EXPLORATION_BONUS) for value in candidate.list_axis_values())
            return candidate.predicted_log_speed + correction

        pending = sorted(self._filter_by_status(NOT_TRIED), key=score_candidate, reverse=True)
        return next((candidate for candidate in pending if candidate.can_fit(budget)), None)

    def _run_candidate(self, candidate: _Candidate) -> None:
        assert candidate.resolved_config
        trial_directory = Path("trials") / f"{candidate.row['number']:04}"
        row = candidate.row | run_trial(candidate.resolved_config, self.flags, self.directory / trial_directory)
        row["stderr"] = str(trial_directory / STDERR_FILE)
        zero_config = candidate.resolved_config.zero_config
        if row["status"] == MEASURED and zero_config.device == "cpu":
            row["needed_bytes"] = row["peak_bytes"]
        elif row["status"] == MEASURED:  # the budget also covers the CUDA context and the allocator's reserve
            row["needed_bytes"] = add_memory_overhead(0, zero_config) + row["reserved_bytes"]
        candidate.row = self._apply_budget(row)

    def _apply_budget(self, row: dict[str, Any]) -> dict[str, Any]:
        """Set the status of a measured `row` by the largest budget."""
        if "needed_bytes" not in row:
            return row
        return row | {"status": FITS if row["needed_bytes"] <= self.budgets[-1] else OVER_BUDGET}

    def _save_results(self) -> dict[str, Any]:
        """Write sweep.json, sweep.csv and each budget's best ds_config, and return the content of sweep.json."""
        timed = [candidate for candidate in self.candidates if "needed_bytes" in candidate.row]
        timed.sort(key=lambda candidate: (candidate.row["needed_bytes"], -candidate.row["tokens_per_second"]))
        front: list[_Candidate] = []  # the Pareto front of memory against throughput
        for candidate in timed:
            if not front or candidate.row["tokens_per_second"] > front[-1].row["tokens_per_second"]:
                front.append(candidate)
        winners = []
        for budget in self.budgets:
            best = next((candidate for candidate in reversed(front) if candidate.row["needed_bytes"] <= budget), None)
            name = f"best-{budget / 2**20:.12g}MiB.json" if budget % 2**30 else f"best-{budget >> 30}GiB.json"
            if best and best.resolved_config:
                write_text(self.directory / name, json.dumps(to_ds_config(best.resolved_config), indent=2) + "\n")
            winners.append({"budget_bytes": budget, "number": best and best.row["number"], "ds_config": best and name})
        rows = [candidate.row for candidate in self.candidates]
        record = {"question": self.search_space, "hardware": self.hardware, "trials": rows, "best": winners}
        record["front"] = [candidate.row["number"] for candidate in front]
        write_record(self.directory / SWEEP_FILE, "sweep", SWEEP_VERSION, record)
        write_text(self.directory / "sweep.csv", _format_csv(rows))
        return record


def _format_csv(rows: list[dict[str, Any]]) -> str:
    def quote_formula(cell: Any) -> Any:
        """Prevent a spreadsheet from evaluating `cell` as a formula."""
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    axes = list(dict.fromkeys(key for row in rows for key in row["changes"]))
    columns = ["status", "tokens_per_second", "peak_bytes", "needed_bytes", "predicted_peak_bytes", "error", "stderr"]
    lines = [["number", *axes, *columns]]
    lines += [[row["number"], *map(row["changes"].get, axes), *map(row.get, columns)] for row in rows]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(quote_formula, line) for line in lines)
    return text.getvalue()
