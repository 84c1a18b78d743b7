"""The host memory that is available to this process."""

from contextlib import suppress
from pathlib import Path

import psutil

# For cgroups v2 and v1: the controller's directory, the limit file, and the memory.stat keys of unreclaimable memory.
_CGROUPS = {
    "": ("", "memory.max", ("anon", "shmem")),
    "memory": ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def get_free_host_bytes(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the available host memory, capped by this process's cgroup limits (a container's or a Slurm job's).

    `membership` is the file that lists the cgroups, and `root` is the mount point of the cgroup file system.
    """
    free_bytes = psutil.virtual_memory().available
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, cgroup_path = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit_file, stat_keys = _CGROUPS[controller]
        for group in (Path(cgroup_path), *Path(cgroup_path).parents):
            directory = root / mount / group.relative_to("/")
            with suppress(OSError, ValueError):  # no such file, or a limit of "max"
                stats = dict(entry.split() for entry in (directory / "memory.stat").read_text().splitlines())
                used_bytes = sum(int(stats.get(name, 0)) for name in stat_keys)
                free_bytes = min(free_bytes, int((directory / limit_file).read_text()) - used_bytes)
    return free_bytes
