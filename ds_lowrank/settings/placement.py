"""The rank and world size of this process, from the environment variables of its launcher or scheduler."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from ds_lowrank.errors import UserError

# The variables that hold the rank, the number of ranks, and the same two within one node.
_LAUNCHER = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE")
_MPI = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_DEFAULT_PORT = 29500


class Placement(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1


def get_placement(environment: Mapping[str, str] = os.environ) -> Placement:
    if "RANK" in environment:
        defaults = ("0", "1", "0", environment.get("LOCAL_SIZE", "1"))  # the deepspeed launcher sets LOCAL_SIZE
        values = [environment.get(name, default) for name, default in zip(_LAUNCHER, defaults, strict=True)]
        return Placement(*map(int, values))
    # A shell under `srun --pty` has Slurm's variables too, but a command typed there runs once.
    for names in _MPI if "SLURM_PTY_PORT" in environment else (*_MPI, _SLURM):
        if all(name in environment for name in names):
            # Slurm writes the tasks of each node as in "8(x2),4".
            return Placement(*(int(re.split(r"\D", environment[name])[0]) for name in names))
    return Placement()


def get_master_address(environment: Mapping[str, str] = os.environ) -> tuple[str, int]:
    """Return the host and port of rank 0."""
    placement, default_port = get_placement(environment), _DEFAULT_PORT
    if job_id := environment.get("SLURM_JOB_ID"):  # Slurm jobs can share a node, so each step gets its own port
        default_port = 20000 + (int(job_id) * 7 + int(environment.get("SLURM_STEP_ID", "0"))) % 10000
    port = int(environment.get("MASTER_PORT", default_port))
    if "MASTER_ADDR" in environment:
        return environment["MASTER_ADDR"], port
    if placement.local_world_size == placement.world_size:
        return "127.0.0.1", port
    if nodes := environment.get("SLURM_STEP_NODELIST"):
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0], port
    raise UserError(
        f"This is rank {placement.rank} of {placement.world_size} on several nodes, and MASTER_ADDR is not set. "
        "Set it to the host name of rank 0, as in `mpirun -x MASTER_ADDR=node1`."
    )
