"""`python -m tests.cli.hanging_rank sleeps|freezes RANK SUBCOMMAND ...`: that rank hangs in the third step."""

import signal
import sys
import time

from ds_lowrank.cli import main
from ds_lowrank.distributed import process_group, watchdog
from tests.training.support import on_step


def hang_rank(_engine):
    watchdog.Watchdog._get_timeout = lambda _: 2  # only now, since starting takes long on a busy machine
    if process_group.get_rank() == int(sys.argv[2]):
        time.sleep(600) if sys.argv[1] == "sleeps" else signal.raise_signal(signal.SIGSTOP)


if __name__ == "__main__":
    watchdog._MAX_TICK_SECONDS = 0.5
    with on_step(3, hang_rank):
        sys.exit(main(sys.argv[3:]))
