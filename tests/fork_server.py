"""Starts launchers and their ranks as forks of a process that has imported the libraries, which saves seconds a start.

After `install_popen_patch`, a fork runs the real program, and has the parent, session, command line, environment and
standard streams that it would have had after `exec`. It imports ds_lowrank itself, but it shares the server's hash
seed and skips the interpreter's finalization. Any command that `_can_fork` rejects starts normally.
"""

import atexit
import ctypes
import gc
import inspect
import logging
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from functools import cache
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import NamedTuple

PRELOADED_MODULES = ("deepspeed", "torch._inductor.compile_fx", "transformers.models.llama.modeling_llama")
DEEPSPEED_LAUNCHERS = ("deepspeed", "deepspeed.launcher.launch")
FORKED_PROGRAMS = (*DEEPSPEED_LAUNCHERS, "torchrun", "example.py", "tests.optim.lean_kernel_checks")
POOL_MODULE = "tests.ranks"
IMPORT_TIME_PREFIXES = ("CUDA_VISIBLE_DEVICES", "DS_ACCELERATOR", "HF_", "OMP_", "TRITON_INTERPRET")
MAX_COMMAND_BYTES = 4096
PR_SET_CHILD_SUBREAPER = 36

_execute_child = subprocess.Popen._execute_child
_server_environment = {}


class Request(NamedTuple):
    command: list[str]
    cwd: str
    environment: dict[str, str]
    new_session: bool


def install_popen_patch():
    """Forks commands that see no GPU, and whose import-time variables equal this process's at this call."""
    _server_environment.update(os.environ, CUDA_VISIBLE_DEVICES="")
    _patch_popen(_can_fork, _fork_from_server)


def _patch_popen(can_fork, fork):
    def execute_child(popen, *arguments):
        options = inspect.signature(_execute_child).bind(popen, *arguments).arguments
        request = _build_request(options)
        if request is None or not can_fork(request):
            return _execute_child(popen, *arguments)
        pipes = [options[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        popen.pid = fork(request, [default if pipe == -1 else pipe for default, pipe in enumerate(pipes)])
        popen._child_created = True
        popen._close_pipe_fds(*(options[pipe + end] for pipe in ("p2c", "c2p", "err") for end in ("read", "write")))

    subprocess.Popen._execute_child = execute_child


def _build_request(options):
    """None unless `options`, the arguments of `Popen._execute_child`, start this interpreter in a supported way."""
    if any(options[name] for name in ("shell", "executable", "preexec_fn", "pass_fds")):
        return None
    if options["process_group"] != -1 or not isinstance(options["args"], list | tuple):
        return None
    command = [os.fsdecode(argument) for argument in options["args"]]
    if Path(command[0]).parent != Path(sys.executable).parent:
        return None
    if not Path(command[0]).name.startswith("python"):  # a console script
        command.insert(0, sys.executable)
    if sum(len(os.fsencode(argument)) + 1 for argument in command) > MAX_COMMAND_BYTES:
        return None
    environment = dict(os.environ if options["env"] is None else options["env"])
    return Request(command, str(Path(options["cwd"] or ".").absolute()), environment, options["start_new_session"])


def _parse_command(command):
    """Whether `command` runs a module rather than a script, and its `sys.argv`."""
    argv = command[2:] if command[1:2] == ["-u"] else command[1:]
    return (True, argv[1:]) if argv[:1] == ["-m"] else (False, argv or [""])


def _get_program_name(request):
    return Path(_parse_command(request.command)[1][0]).name


def _can_fork(request):
    def select_variables(environment):
        return {name: value for name, value in environment.items() if name.startswith(IMPORT_TIME_PREFIXES)}

    is_same_environment = select_variables(request.environment) == select_variables(_server_environment)
    return is_same_environment and _get_program_name(request) in FORKED_PROGRAMS


def _can_launcher_fork(request):
    """A pool's last rank needs a hash seed of its own, to expose an iteration order that differs between processes."""
    if (name := _get_program_name(request)) == POOL_MODULE:
        return int(request.environment["RANK"]) + 1 < int(request.environment["WORLD_SIZE"])
    return not name.startswith("-")


@cache
def _start_server():
    connection, server_end = Pipe()
    with server_end:
        padding = " " * MAX_COMMAND_BYTES  # forks overwrite it with their command lines
        server = subprocess.Popen(
            [sys.executable, "-u", "-P", __file__, str(server_end.fileno()), padding],
            env={"TORCH_CPP_LOG_LEVEL": "ERROR"} | _server_environment,  # as `cli.main` sets it before its imports
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[server_end.fileno()],
        )
    atexit.register(lambda: (server.kill(), server.wait()))
    return connection


def _fork_from_server(request, descriptors):
    """The server forks twice and the intermediate process exits, so this process, a subreaper, adopts the fork."""
    connection, prctl = _start_server(), ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        connection.send(tuple(request))
        for descriptor in descriptors:
            send_handle(connection, descriptor, None)
        pid = connection.recv()
        connection.recv()  # the intermediate process has exited
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
    if pid is None:
        raise OSError(f"The fork server could not start {request.command} in {request.cwd}.")
    return pid


def _serve_requests(connection):
    gc.disable()
    for name in PRELOADED_MODULES:
        import_module(name)
    gc.freeze()
    gc.enable()
    while True:
        request = Request(*connection.recv())
        descriptors = [recv_handle(connection) for _ in range(3)]
        if (intermediate := os.fork()) == 0:
            try:
                connection.send(_fork_process(request, descriptors))
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
        connection.send(os.waitpid(intermediate, 0))


def _fork_process(request, descriptors):
    """Returns the child's pid once it has its session and command line, as `Popen` does after `exec`."""
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        os.read(reader, 1)  # until the child closes its descriptors
        os.close(reader)
        return pid
    exit_code = 1
    try:
        _configure_process(request, descriptors)
        exit_code = _run_program(request)
        threading._shutdown()
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_code)


def _configure_process(request, descriptors):
    if request.new_session:
        os.setsid()
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
    os.chdir(request.cwd)
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])  # of argv
    ctypes.memmove(start, b"\0".join(map(os.fsencode, request.command)).ljust(end - start, b"\0"), end - start)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    os.environ.clear()
    os.environ.update(request.environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["torch"].seed()
    import_module("numpy.random").seed()
    logger = logging.getLogger("DeepSpeed")
    for target in (logger, *logger.handlers):  # a launcher's --quiet does not apply to its ranks
        target.setLevel(logging.WARNING)


def _run_program(request):
    """Returns the exit code."""
    is_module, sys.argv = _parse_command(request.command)
    python_path = [directory for directory in os.environ.get("PYTHONPATH", "").split(os.pathsep) if directory]
    sys.path[:0] = [request.cwd if is_module else str(Path(sys.argv[0]).absolute().parent), *python_path]
    sys.modules.pop("sitecustomize", None)
    with suppress(ModuleNotFoundError):
        import_module("sitecustomize")
    subprocess.Popen._execute_child = _execute_child
    if _get_program_name(request) in DEEPSPEED_LAUNCHERS:  # torchrun has threads when it starts its ranks
        _patch_popen(_can_launcher_fork, _fork_process)
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as exit_request:
        if exit_request.code is None or isinstance(exit_request.code, int):
            return (exit_request.code or 0) & 0xFF
        print(exit_request.code, file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    with suppress(EOFError):
        _serve_requests(Connection(int(sys.argv[1])))
