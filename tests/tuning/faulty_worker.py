"""A trial worker that fails in the way that its seed selects, or else runs the real worker."""

import json
import os
import signal
import sys
import time
from pathlib import Path

directory = Path(sys.argv[1])
(directory / "port").write_text(os.environ["MASTER_PORT"])
fault = json.loads((directory / "job.json").read_text())["ds_config"]["lowrank"]["seed"]
if fault == 1:
    raise ValueError("injected fault")
if fault == 2:
    os.kill(os.getpid(), signal.SIGKILL)
if fault == 3:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)

from ds_lowrank.tuning.trial_worker import main  # noqa: E402

main(directory)
