"""The files of a check. Each is brought up to date as a job ends."""

import io
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ds_lowrank.runs.record import PROFILE_VERSION
from ds_lowrank.storage import write_bytes, write_record

RESULTS_FILE, LOG_FILE, PROFILES_FILE, SUMMARY_FILE = "results.jsonl", "log.txt", "profiles.zip", "summary.txt"


class ResultStore:
    def __init__(self, output_directory: Path, scratch_directory: Path, job_names: Sequence[str]) -> None:
        self._output_directory, self._scratch_directory = output_directory, scratch_directory
        self._job_names = job_names
        self.results: list[dict[str, Any]] = []

    def add_result(self, result: dict[str, Any]) -> None:
        self.results.append(result)
        self._append_text(RESULTS_FILE, json.dumps(result, ensure_ascii=False) + "\n")
        if "profile" in result:
            self._write_profiles()
        print(f"{result['end_seconds']:4.0f} s  {result['name']}: {result['status']}", flush=True)

    def add_log(self, job_name: str, output: str) -> None:
        self._append_text(LOG_FILE, f"===== {job_name} =====\n{output}\n")

    def _append_text(self, file_name: str, text: str) -> None:
        with (self._output_directory / file_name).open("a", encoding="utf-8") as file:
            file.write(text)

    def _write_profiles(self) -> None:
        """One file for each profile, as in memory_profiles/, with the rows of all its jobs."""
        by_job = {result["name"]: result["profile"] for result in self.results if "profile" in result}
        profiles: dict[str, dict[str, Any]] = {}
        for name in filter(by_job.__contains__, self._job_names):
            profiles.setdefault(name.split("/")[0], by_job[name] | {"rows": []})["rows"] += by_job[name]["rows"]
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for name, profile in profiles.items():
                profile["command"] += f" --variants {' '.join(row['variant'] for row in profile['rows'])}"
                path = self._scratch_directory / f"{name}-{'gpu' if profile['settings']['device'] == 'cuda' else 'cpu'}"
                write_record(path, "profile", PROFILE_VERSION, profile)
                archive.write(path, f"{path.name}.json")
        write_bytes(self._output_directory / PROFILES_FILE, content.getvalue())
