"""`python -m benchmarks.stream_kernel --json`: compiled beside the other jobs, then timed alone."""

import io
import json
import runpy
import subprocess
import sys
from contextlib import redirect_stdout

import torch

from benchmarks.gpu_check.protocol import GIB, PASSED, Client, run_job

_MODULE = "benchmarks.stream_kernel"
_GPU_BYTES = 5 * GIB


def time_stream_kernel(client: Client, device: str) -> None:
    arguments = ["--json", "--device", device]
    client.reserve_memory(_GPU_BYTES)
    subprocess.run([sys.executable, "-m", _MODULE, *arguments, "--compile-only"], check=True)
    # The timing runs in this process, so that the other jobs are not suspended while torch and CUDA start.
    torch.zeros(1, device=device)
    sys.argv[1:] = arguments
    with client.run_exclusively(_GPU_BYTES), redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_module(_MODULE, run_name="__main__")
        except SystemExit as request:
            if request.code:
                raise RuntimeError(f"{_MODULE} exited with {request.code!r}: {output.getvalue()}") from None
    client.send_result({"status": PASSED, "timings": json.loads(output.getvalue())})


if __name__ == "__main__":
    run_job(time_stream_kernel)
