"""A forked rank is equivalent to the process that the launcher would have executed."""

import json
import os
import sys

from ds_lowrank.distributed.launcher import LocalLauncher

PROBE = """
import json, os, sys, psutil
process = psutil.Process()
print(json.dumps({
    "preloaded": "torch" in sys.modules,
    "command": [word for word in process.cmdline() if word],
    "argv": sys.argv[1:],
    "ancestors": [parent.pid for parent in process.parents()[:2]],
    "session": os.getsid(0),
    "cwd": os.getcwd(),
    "variables": [os.environ["RANK"], os.environ["PROBE_VALUE"]],
}))
sys.exit(7)
"""


def test_forked_rank_matches_executed_process(tmp_path):
    (tmp_path / "probe.py").write_text(PROBE)
    environment = os.environ | {"PROBE_VALUE": "given"}
    with (
        (tmp_path / "output").open("w") as output,
        LocalLauncher("probe", ["a b"], 1, "cpu", cwd=tmp_path, env=environment, stdout=output) as launcher,
    ):
        assert launcher.wait(240) == 7
    actual = json.loads((tmp_path / "output").read_text().splitlines()[0])
    assert actual == {
        "preloaded": True,
        "command": [sys.executable, "-u", "-m", "probe", "a b"],
        "argv": ["a b"],
        "ancestors": [actual["session"], os.getpid()],
        "session": actual["session"],
        "cwd": str(tmp_path),
        "variables": ["0", "given"],
    }
