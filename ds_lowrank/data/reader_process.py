"""Reads a stream's training sequences in a subprocess, so that parsing and packing do not hold the trainer's GIL."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ds_lowrank.data.corpus import Corpus, SequenceReader
from ds_lowrank.errors import RunError, UserError, format_error

_PARENT_POLL_SECONDS = 0.2


def open_training_reader(corpus: Corpus, seq_len: int, seed: int, *, padded: bool = False) -> SequenceReader:
    """As `corpus.training_rows`, but in a subprocess if `corpus` is a stream or a mixture that has one."""
    if corpus.token_count is None:
        return SubprocessReader(corpus, seq_len, seed, padded)
    return corpus.training_rows(seq_len, seed, padded=padded)


def wrap_read_error(error: Exception) -> UserError | RunError:
    """A library's own exception becomes a RunError, since another process may be unable to unpickle it."""
    if isinstance(error, UserError | RunError):
        return error
    return RunError(f"Cannot read the training data: {format_error(error)}")


class _Reply(NamedTuple):
    """The subprocess's sequences, and its reader's attributes after them."""

    sequences: np.ndarray
    position: Any
    estimated_epoch: float
    epochs: dict[str, float] | None


class _PythonWarning(NamedTuple):
    """The arguments of `warnings.warn_explicit`."""

    message: str
    category: type[Warning]
    filename: str
    lineno: int


class SubprocessReader(SequenceReader):
    """The sequences and states of `corpus.training_rows`, for a streamed `corpus`.

    The position is kept in this process. `take` starts a subprocess from it if none is running, and `close` kills it.
    """

    def __init__(self, corpus: Corpus, seq_len: int, seed: int, padded: bool) -> None:
        super().__init__(corpus, seq_len, seed, padded)
        reader = corpus.training_rows(seq_len, seed, padded=padded)  # validates the arguments, and reads no data
        self._settings = reader.state_dict()
        self._position = self._settings.pop("position")
        self._estimated_epoch, self._epochs = reader.estimated_epoch, reader.epochs
        self._pickled_corpus = pickle.dumps(corpus)
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def estimated_epoch(self) -> float:
        return self._estimated_epoch

    @property
    def epochs(self) -> dict[str, float] | None:
        return self._epochs

    def take(self, count: int) -> np.ndarray:
        try:
            reply = self._request_sequences(count)
        except BaseException:
            self.close()
            raise
        self._position, self._estimated_epoch, self._epochs = reply.position, reply.estimated_epoch, reply.epochs
        return reply.sequences.astype(np.int64)

    def cancel(self) -> None:
        if process := self._process:
            process.kill()
            process.wait()

    def close(self) -> None:
        if self._process:
            self.cancel()
            self._connection.close()
            self._process = None

    def _request_sequences(self, count: int) -> _Reply:
        """Log records and warnings that precede the reply go to this process's handlers."""
        requests: list[object] = [count]
        if self._process is None:
            self._process, self._connection = _start_subprocess()
            requests = [self._pickled_corpus, self.state_dict(), count]
        while True:
            try:
                while requests:
                    # After a failed `send`, collecting its buffer prints a BufferError.
                    self._connection.send_bytes(pickle.dumps(requests.pop(0)))
                message = self._connection.recv()
            except (EOFError, OSError):
                self.cancel()  # a process that is already exiting keeps its own exit code
                raise RunError(_describe_exit(self._process)) from None
            match message:
                case _Reply():
                    return message
                case _PythonWarning():
                    warnings.warn_explicit(*message)
                case logging.LogRecord():
                    if (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                        logger.handle(message)
                case _:
                    raise message


def _start_subprocess() -> tuple[subprocess.Popen[bytes], Connection]:
    """A new interpreter: a fork is unsafe with CUDA or threads, and multiprocessing's spawn imports `__main__`."""
    connection, child_connection = Pipe()
    descriptor = child_connection.fileno()
    script = f"from {__name__} import run_subprocess; run_subprocess({descriptor}, {os.getpid()})"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    # Launchers, schedulers and Ctrl-C signal a rank's children too, and the rank must still finish its step and save.
    # The subprocess inherits this thread's signal mask, which protects it even before its interpreter has started.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", script], stdin=subprocess.DEVNULL, pass_fds=[descriptor], env=environment
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        child_connection.close()
    return process, connection


def _describe_exit(process: subprocess.Popen[bytes]) -> str:
    if process.returncode == -signal.SIGKILL:
        # Not "out of memory", which is_out_of_memory would report as this process's own failed allocation.
        cause = "was killed by SIGKILL. Check the kernel log for the OOM killer"
    elif process.returncode < 0:
        cause = f"was killed by signal {-process.returncode} ({signal.strsignal(-process.returncode)})"
    else:
        cause = f"exited with code {process.returncode}. Its traceback is on standard error"
    return f"The subprocess that reads the training data (pid {process.pid}) {cause}."


class _MessageQueue:
    """Sends messages to the parent from any thread, with the interface that QueueHandler needs."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.RLock()

    def put_nowait(self, message: object) -> None:
        with self._lock:
            self._connection.send(message)

    def send_warning(self, text: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        self.put_nowait(_PythonWarning(str(text), category, filename, lineno))


def run_subprocess(descriptor: int, parent_pid: int) -> NoReturn:
    """The subprocess's entry point. `descriptor` is its end of the connection to the process `parent_pid`."""
    threading.Thread(target=_wait_for_parent_exit, args=[parent_pid], daemon=True).start()
    connection = Connection(descriptor)
    try:
        _handle_requests(connection)
    except (EOFError, ConnectionError):
        pass  # the parent has exited
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # interpreter shutdown could wait for a thread whose read has stalled


def _wait_for_parent_exit(parent_pid: int) -> NoReturn:
    """Polls, because a stalled read never sees the connection close, and PR_SET_PDEATHSIG fires when a thread ends."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def _handle_requests(connection: Connection) -> None:
    """Answers each sequence count with a _Reply, and returns after it has sent an exception instead."""
    messages = _MessageQueue(connection)
    logger = logging.getLogger("ds_lowrank")
    logger.addHandler(QueueHandler(messages))  # type: ignore[arg-type]
    logger.propagate = False
    warnings.showwarning = messages.send_warning  # type: ignore[assignment]
    # Nothing is sent until all three are received: the parent does not receive while it is sending them.
    pickled_corpus, state, count = connection.recv(), connection.recv(), connection.recv()
    try:
        reader = pickle.loads(pickled_corpus).training_rows(state["seq_len"], state["seed"], padded=state["padded"])
        del pickled_corpus
        reader.load_state_dict(state)
        while True:
            batch = reader.take(count).astype(np.int32)
            messages.put_nowait(_Reply(batch, reader.state_dict()["position"], reader.estimated_epoch, reader.epochs))
            count = connection.recv()
    except Exception as error:
        messages.put_nowait(wrap_read_error(error))
