import gc
import os

import pytest
import torch

from ds_lowrank.cli.host_memory import configure_gc, configure_malloc
from tests import fork_server

# Test workers and their ranks share the cores, and use only loopback.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
torch.set_num_threads(1)
configure_malloc()
configure_gc()

# Tests that are not marked `gpu` run on the CPU, on any machine. CUDA reads the visible GPUs once, here.
HAS_CUDA, VISIBLE_DEVICES = torch.cuda.is_available(), os.environ.get("CUDA_VISIBLE_DEVICES")
os.environ["DS_ACCELERATOR"] = "cpu"
fork_server.install_popen_patch()

# These files run first, so that no worker starts a long one when the other is about to finish.
SLOW_FILES = (
    *("test_fusion.py", "test_updates.py", "test_gradients.py", "test_plan.py", "test_examples.py"),
    *("test_launchers.py", "test_memory_model.py", "test_resume.py", "test_hf_trainer.py", "test_muon.py"),
    "test_graphed_engine.py",
    *("test_init_from.py", "test_subcommands.py", "test_kernels.py", "test_sweep.py", "test_kills.py"),
)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would sort the files by their number of tests


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    priorities = {name: index for index, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: priorities.get(item.path.name, len(priorities)))
    gc.freeze()  # later collections skip the imported modules


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    from ds_lowrank.distributed.process_group import get_gpu_error
    from tests.ranks import RankPool

    RankPool.trace_memory = not item.get_closest_marker("untraced")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # for the processes that a test starts
    if not item.get_closest_marker("gpu"):
        return
    del os.environ["CUDA_VISIBLE_DEVICES"]
    if VISIBLE_DEVICES is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = VISIBLE_DEVICES
    if cause := get_gpu_error():
        pytest.fail(f"This machine has a GPU, but {cause}.", pytrace=False)
    if not HAS_CUDA:
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["DS_LOWRANK_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def rank_pool(private_cache):
    """A function that returns the session's RankPool for a world size and a device type."""
    from tests.ranks import RankPool

    pools = {}
    yield lambda world_size, device="cpu": pools.setdefault((world_size, device), RankPool(world_size, device))
    for pool in pools.values():
        pool.close()
