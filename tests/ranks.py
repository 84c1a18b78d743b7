"""A pool of ranks that the real launcher starts once, and that run the functions of successive tests."""

import gc
import os
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path

import pytest

from ds_lowrank.cli.host_memory import configure_gc
from ds_lowrank.distributed import process_group
from ds_lowrank.distributed.launcher import LocalLauncher

ROOT = Path(__file__).parent.parent
TIMEOUT_SECONDS = float(os.environ.get("TEST_RANKS_TIMEOUT", 240))  # gpu-check suspends the tests during its timings


class RankPool:
    trace_memory = True  # false during a test that is marked `untraced`

    def __init__(self, world_size, device="cpu"):
        self.world_size, self.device, self._stack, self._connections = world_size, device, ExitStack(), []

    def _start_ranks(self):
        listener = self._stack.enter_context(Listener(family="AF_UNIX"))
        listener._listener._socket.settimeout(1)
        launcher = LocalLauncher("tests.ranks", [listener.address], self.world_size, self.device, cwd=ROOT)
        self._stack.enter_context(launcher)
        connections, deadline = [], time.monotonic() + TIMEOUT_SECONDS
        while len(connections) < self.world_size:
            with suppress(TimeoutError):
                connections.append(self._stack.enter_context(listener.accept()))
            if launcher.wait(0.01) is not None or time.monotonic() > deadline:
                self.close()
                pytest.fail(f"The pool of {self.world_size} ranks did not start.", pytrace=False)
        self._connections = sorted(connections, key=lambda connection: connection.recv())

    def run(self, function, *arguments, **options):
        """Call `function` on every rank and return rank 0's result. Any error fails the test and restarts the pool."""
        if not self._connections:
            self._start_ranks()
        for connection in self._connections:
            connection.send((function, arguments, options, self.trace_memory))
        results = {}
        while pending := [connection for connection in self._connections if connection not in results]:
            ready = wait(pending, TIMEOUT_SECONDS)
            failure, result = ready[0].recv() if ready else (f"No rank responded in {TIMEOUT_SECONDS} s.", None)
            if failure:
                self.close()
                pytest.fail(failure, pytrace=False)
            results[ready[0]] = result
        return results[self._connections[0]]

    def close(self):
        self._stack.close()
        self._connections = []


if __name__ == "__main__":
    configure_gc()
    from ds_lowrank.training.entry import run_training
    from ds_lowrank.training.step_metrics import StepMetricsCollector

    process_group.init_distributed()
    gc.freeze()
    with Client(sys.argv[1]) as server:
        server.send(process_group.get_rank())
        while True:
            try:
                function, arguments, options, trace_memory = server.recv()
            except EOFError:
                os._exit(0)
            # As defaults, so that they also apply through `main`, `initialize` and the Trainer.
            for target in (run_training, StepMetricsCollector.__init__):
                target.__kwdefaults__["trace_memory"] = trace_memory
            try:
                server.send((None, function(*arguments, **options)))
            except BaseException:
                server.send((traceback.format_exc(), None))
