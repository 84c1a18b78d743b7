"""`train` as users start and stop it."""

import os
import signal
import sys
from pathlib import Path
from subprocess import PIPE, Popen

import psutil
import pytest

from ds_lowrank.distributed.launcher import LocalLauncher, find_free_port
from tests.cli.support import BIN, SMALL_RUN, find_processes, read_step_records, run_command, wait_until

TEST_DIRECTORY = Path(__file__).parent


def build_deepspeed_command(*options):
    address = ["--master_port", find_free_port(), "--master_addr", "127.0.0.1"]
    return [BIN / "deepspeed", *address, *options, "--module", "ds_lowrank"]


def make_short_timeout_env(**variables):
    """An environment in which the deepspeed launcher kills a rank after one second, and not thirty."""
    directories = [str(TEST_DIRECTORY / "short_timeouts"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, directories)), **variables}


def start_process(command, **options):
    return Popen([*map(str, command)], stdout=PIPE, text=True, start_new_session=True, **options)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    run = tmp_path_factory.mktemp("reference")
    # With no compiler on the path, anything that DeepSpeed tried to build would fail.
    command = [sys.executable, "-m", "ds_lowrank", "train", *SMALL_RUN, "--steps", 4, "--output", run]
    result = run_command(*command, env=os.environ | {"PATH": ""})
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout, read_step_records(run)


def test_piped_output_has_plain_lines_and_memory_table(reference):
    stdout, _ = reference
    assert "\x1b" not in stdout
    assert len([line for line in stdout.splitlines() if "tok/s" in line and "checkpointed" in line]) == 4
    assert "full-rank, checkpointed" in stdout
    assert "DeepSpeed" not in stdout


def test_step_record_has_metrics_and_their_origins(reference):
    record = reference[1][-1]
    assert (record["step"], record["tokens"], record["skipped"]) == (4, 256, False)
    assert all(record[name] > 0 for name in ("loss", "lr", "grad_norm", "tokens_per_second", "reconstruction_error"))
    assert 0 < record["mfu"] < 1
    memory, how = record["memory"], record["memory"]["how"]
    assert (memory["reserved_bytes"], memory["nvml_bytes"], how["nvml_bytes"]) == (None, None, None)
    assert how["rss_bytes"] == "measured this step"
    assert how["peak_bytes"] == how["activation_bytes"] == "measured at step 2"
    for name in ("checkpoint_peak_bytes", "checkpoint_activation_bytes", "full_rank_checkpoint_peak_bytes"):
        assert (memory[name] > 0, how[name]) == (True, "traced by shapes")


def assert_same_losses(run, reference):
    for actual, expected in zip(read_step_records(run), reference[1], strict=True):
        assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert actual["validation"]["loss"] == pytest.approx(expected["validation"]["loss"], rel=1e-5)


def test_torchrun_matches_single_process(reference, tmp_path):
    address = ["--master_addr", "127.0.0.1", "--master_port", find_free_port()]
    torchrun = [BIN / "torchrun", "--nproc_per_node", 2, *address]
    result = run_command(*torchrun, "-m", "ds_lowrank", "train", *SMALL_RUN, "--steps", 4, "--output", tmp_path)
    assert result.returncode == 0, result.stderr
    assert_same_losses(tmp_path, reference)


def test_two_node_launch_matches_single_process(reference, tmp_path):
    (hosts := tmp_path / "hostfile").write_text("first slots=1\nsecond slots=1\n")
    launcher = build_deepspeed_command("--hostfile", hosts, "--no_ssh")
    job = ["train", *SMALL_RUN, "--steps", 4, "--zero-stage", 3, "--output", tmp_path / "run"]
    nodes = [start_process([launcher[0], "--node_rank", node, *launcher[1:], *job]) for node in (0, 1)]
    assert [(node.communicate(timeout=200), node.returncode)[1] for node in nodes] == [0, 0]
    assert_same_losses(tmp_path / "run", reference)


def test_slurm_launch_works_when_hostnames_resolve_to_loopback(reference, tmp_path):
    unshare = ["unshare", "--user", "--map-root-user", "--net", "--mount", "--uts"]
    if run_command("sh", "-c", f"{' '.join(unshare)} ip link add one type veth peer name two").returncode:
        pytest.skip("needs network namespaces")
    job = [sys.executable, "-m", "ds_lowrank", "train", *SMALL_RUN, "--steps", 4, "--output", tmp_path / "run"]
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
    environment |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_LOCALID": "0"}
    environment |= {"SLURM_STEP_NODELIST": "node[0-1]", "SLURM_JOB_ID": "17"}
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE"):  # set if a previous test initialized this process
        environment.pop(name, None)
    result = run_command(*unshare, "sh", TEST_DIRECTORY / "two_nodes.sh", *job, env=environment, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "on 2 × cpu" in result.stdout
    assert_same_losses(tmp_path / "run", reference)


@pytest.mark.parametrize(("how", "rank"), [("sleeps", 1), ("freezes", 0)])
def test_watchdog_ends_job_and_reports_hung_rank(tmp_path, how, rank):
    job = [how, str(rank), "train", *SMALL_RUN, "--output", str(tmp_path / "run")]
    options = {"cwd": TEST_DIRECTORY.parents[1], "env": make_short_timeout_env()}
    with (
        (tmp_path / "errors").open("w") as errors,
        LocalLauncher("tests.cli.hanging_rank", job, 2, "cpu", stderr=errors, **options) as launch,
    ):
        assert launch.wait(240) == 1
    (message,) = (line for line in (tmp_path / "errors").read_text().splitlines() if line.startswith("ds-lowrank:"))
    assert f"because of rank {rank} (process" in message
    assert f"rank {1 - rank}" not in message
    assert not find_processes(tmp_path)


def test_user_error_under_launcher_prints_one_message(tmp_path):
    job = ["train", "--data", "nowhere/train.jsonl", "--output", tmp_path / "run"]
    result = run_command(*build_deepspeed_command("--num_gpus", 2), *job)
    assert result.returncode == 2
    assert result.stderr.count("nowhere/train.jsonl") == 1
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("how", ["sigterm to deepspeed", "ctrl-c", "sigterm to --launch"])
def test_signal_completes_slow_save_and_leaves_no_process(tmp_path, how):
    job = ["train", *SMALL_RUN, "--steps", 100_000, "--save-every", 100_000, "--output", tmp_path]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would the launcher
    if "launch" in how:
        command = [BIN / "ds-lowrank", *job, "--launch"]
    else:
        command = [*build_deepspeed_command("--num_gpus", 2), *job]
    parent = start_process(command, env=make_short_timeout_env(SECONDS_TO_SAVE="3"))
    try:
        wait_until(lambda: len(read_step_records(tmp_path)) > 2)
        listening = [c for p in find_processes(tmp_path) for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {connection.laddr.ip for connection in listening} <= {"127.0.0.1", "::1"}
        os.killpg(parent.pid, signal.SIGINT) if how == "ctrl-c" else parent.terminate()
        assert "Stopped at step" in parent.communicate(timeout=120)[0]
        wait_until(lambda: not find_processes(tmp_path))
    finally:
        for process in find_processes(tmp_path):
            process.kill()
    last_step = read_step_records(tmp_path)[-1]["step"]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [f"step-{last_step:09}"]
