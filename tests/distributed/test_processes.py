"""Rank placement, thread counts, device selection and hang detection."""

import base64
import json
import os
import sys
from unittest.mock import Mock

import pytest
import torch

from ds_lowrank.distributed import launcher, process_group
from ds_lowrank.distributed.watchdog import Watchdog, find_hung_ranks
from ds_lowrank.errors import UserError
from ds_lowrank.settings.placement import Placement, get_master_address, get_placement
from tests.training.support import on_step, run_train

SRUN = {"SLURM_PROCID": "9", "SLURM_STEP_NUM_TASKS": "16", "SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": "8(x2)"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}
MPIRUN |= {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (SRUN, Placement(9, 16, 1, 8)),
        (MPIRUN, Placement(3, 4, 1, 2)),
        (SRUN | MPIRUN, Placement(3, 4, 1, 2)),
        ({"PMI_RANK": "2", "PMI_SIZE": "3", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1"}, Placement(2, 3, 0, 1)),
        (SRUN | {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_SIZE": "4"}, Placement(5, 8, 1, 4)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"}, Placement()),  # an sbatch script itself
        (SRUN | {"SLURM_PTY_PORT": "1"}, Placement()),
    ],
)
def test_get_placement_reads_launcher_variables(environment, expected):
    assert get_placement(environment) == expected


def test_get_master_address_reads_scheduler_variables():
    assert get_master_address(SRUN | {"SLURM_STEP_NODELIST": "rack[1-2]-gpu[07,09-12],other"})[0] == "rack1-gpu07"
    assert get_master_address(MPIRUN | {"MASTER_ADDR": "head", "MASTER_PORT": "7"}) == ("head", 7)
    with pytest.raises(UserError, match="MASTER_ADDR is not set"):
        get_master_address(MPIRUN)


@pytest.mark.parametrize(("parent_environment", "expected"), [({}, [16]), ({"OMP_NUM_THREADS": "1"}, [])])
def test_thread_count_overrides_torchrun_but_not_user(monkeypatch, parent_environment, expected):
    for name in ("TORCHELASTIC_RUN_ID", "RANK", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setattr(process_group.psutil.Process, "environ", lambda _: parent_environment)
    monkeypatch.setattr(process_group.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    actual = []
    monkeypatch.setattr(torch, "set_num_threads", actual.append)
    process_group._set_thread_count(Placement(1, 4, 1, 4))
    assert actual == expected


def test_launcher_accepts_gpu_uuids(monkeypatch):
    from deepspeed.launcher.launch import parse_args

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-8932f937,MIG-1c6b7a2e,GPU-77")
    monkeypatch.setattr(launcher.psutil, "Popen", popen := Mock())
    launcher.LocalLauncher("ds_lowrank", [], 2, "cuda")
    monkeypatch.setattr(sys, "argv", popen.call_args.args[0][2:])
    world_info = json.loads(base64.urlsafe_b64decode(parse_args().world_info))
    assert world_info == {"localhost": ["GPU-8932f937", "MIG-1c6b7a2e"]}


def has_probed_ops():
    return "__compatible_ops__" in vars(process_group.load_deepspeed().ops)


def test_init_distributed_probes_no_op(rank_pool):
    assert not rank_pool(2).run(has_probed_ops)


def test_get_device_type_rejects_unusable_gpu(monkeypatch):
    monkeypatch.setattr(process_group, "_has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert process_group.get_device_type() == "cpu"  # conftest sets DS_ACCELERATOR=cpu
    monkeypatch.delenv("DS_ACCELERATOR")
    with pytest.raises(UserError, match="has an NVIDIA GPU, but torch"):
        process_group.get_device_type()


def test_gpu_marker_fails_on_unusable_gpu(monkeypatch):
    from tests.conftest import pytest_runtest_setup

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(process_group, "_has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(BaseException, match="This machine has a GPU") as raised:
        pytest_runtest_setup(Mock())
    assert raised.type is pytest.fail.Exception


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ({0: (60, 7), 1: (60, 7)}, [2]),
        ({0: (60, 8), 1: (55, 7), 2: (60, 8)}, [1]),
        ({0: (0, 7), 1: (0, 7), 2: (60, 7)}, [2]),  # ranks 0 and 1 are still running micro-batches
    ],
)
def test_find_hung_ranks_selects_unresponsive_or_lagging_rank(states, expected):
    reports = {rank: {"idle_seconds": seconds, "collectives": count} for rank, (seconds, count) in states.items()}
    assert find_hung_ranks(reports, 3) == expected


def test_watchdog_uses_shutdown_timeout_except_while_saving(tmp_path):
    watchdog = Watchdog(tmp_path, 2400)
    assert watchdog._get_timeout() == 2400
    watchdog.use_shutdown_timeout()
    assert watchdog._get_timeout() == 60
    with watchdog.use_full_timeout():
        assert watchdog._get_timeout() == 2400


def get_deepspeed_group_timeout(output_directory):
    groups = []
    with on_step(1, lambda engine: groups.append(engine.seq_data_parallel_group)):
        run_train(output_directory, steps=1, hang_seconds=9000)
    return groups[0]._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def test_collective_timeout_exceeds_watchdog_timeout(rank_pool, tmp_path):
    assert rank_pool(2).run(get_deepspeed_group_timeout, tmp_path) > 9000
