"""`pytest -m gpu tests/gpu`, in parallel."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu_check.protocol import FAILED, PASSED, Client, run_job

_REPOSITORY = Path(__file__).parents[2]
_RANKS_TIMEOUT_SECONDS = 3600  # it would count the time that this job is suspended; the scheduler's timeouts do not


def run_tests(client: Client, device: str, worker_count: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        report_path = Path(scratch, "report.xml")
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "tests/gpu", "--verbose", "--tb=short"]
        command += [f"--numprocesses={worker_count}", "--dist=loadgroup", "--durations=15", f"--junitxml={report_path}"]
        environment = os.environ | {"TEST_RANKS_TIMEOUT": str(_RANKS_TIMEOUT_SECONDS)}
        if device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        exit_code = subprocess.run(command, cwd=_REPOSITORY, env=environment).returncode
        cases = list(ElementTree.parse(report_path).iter("testcase"))
    failures = {
        case.get("name"): outcome.get("message", "")[-300:]
        for case in cases
        for outcome in case
        if outcome.tag in ("failure", "error")
    }
    skipped_count = sum(case.find("skipped") is not None for case in cases)
    passed_count = len(cases) - len(failures) - skipped_count
    result = {"status": PASSED, "passed_count": passed_count, "skipped_count": skipped_count, "failures": failures}
    if exit_code or (device == "cuda" and not passed_count):
        result |= {"status": FAILED, "error": f"pytest exited with code {exit_code}"}
    client.send_result(result)


if __name__ == "__main__":
    run_job(run_tests)
