"""Writing and pruning checkpoints."""

import hashlib
import os
import threading
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from ds_lowrank.checkpoint import format as checkpoint_format
from ds_lowrank.checkpoint import manager
from ds_lowrank.distributed.free_memory import get_free_host_bytes
from tests.training.support import call_train, list_saved_steps, load_last_state, on_step, run_train, stop_after_step

pytestmark = pytest.mark.untraced


@pytest.mark.parametrize("seed", range(4))
def test_safetensors_reads_written_shard(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(checkpoint_format, "_CHUNK_BYTES", 100)
    torch.manual_seed(seed)
    dtypes = [torch.uint8, torch.bfloat16, torch.float32, torch.float16] * 2
    tensors = {
        f"β.{n}|weight|0": (torch.rand(300) * 99).to(dtype)[n : torch.randint(9, 300, ())]
        for n, dtype in enumerate(dtypes)
    }
    path = tmp_path / "shard"
    checksum = checkpoint_format.write_shard(path, checkpoint_format.serialize_shard(tensors, copy=False))
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)
    assert checksum == hashlib.sha256(path.read_bytes()).hexdigest()


def train_with_blocked_write(output, free_bytes):
    """Return whether step 5 started before the checkpoint of step 3 was written."""
    step_started, overlapped = threading.Event(), []

    def write_shard(path, chunks, real=checkpoint_format.write_shard):
        overlapped.append(step_started.wait(60 if free_bytes else 0))
        return real(path, chunks)

    with (
        patch.object(checkpoint_format, "write_shard", write_shard),
        patch.object(manager, "get_free_host_bytes", lambda: free_bytes),
        on_step(5, lambda _: step_started.set()),
    ):
        run_train(output, save_every=3)
    return overlapped[0]


@pytest.mark.parametrize("free_bytes", [1 << 40, 0], ids=["background", "blocking"])
def test_background_save_overlaps_training_and_is_consistent(rank_pool, tmp_path, free_bytes):
    assert rank_pool(2).run(train_with_blocked_write, tmp_path / "run", free_bytes) == bool(free_bytes)
    rank_pool(2).run(stop_after_step, 3, tmp_path / "stopped")
    (tmp_path / "run/checkpoints/step-000000006").rename(tmp_path / "later")
    torch.testing.assert_close(load_last_state(tmp_path / "run"), load_last_state(tmp_path / "stopped"), rtol=0, atol=0)


def test_free_host_bytes_respects_cgroup_limit(tmp_path):
    (tmp_path / "membership").write_text("0::/job/step\n")
    for group, limit in (("job", "5000"), ("job/step", "max")):
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(limit)
        (tmp_path / group / "memory.stat").write_text("anon 1000\nfile 3900\nshmem 100\n")
    assert get_free_host_bytes(tmp_path / "membership", tmp_path) == 3900


def test_milestones_are_saved_and_never_pruned(rank_pool, tmp_path):
    rank_pool(1).run(run_train, tmp_path, steps=8, save_every=2, keep=1, keep_every=3)
    assert list_saved_steps(tmp_path) == [3, 6, 8]
    rank_pool(1).run(call_train, tmp_path, steps=11, keep_every=5)
    assert list_saved_steps(tmp_path) == [3, 6, 10, 11]


def train_with_umask(mask, output):
    before = os.umask(mask)
    try:
        run_train(output, steps=1)
    finally:
        os.umask(before)


def test_checkpoint_files_follow_umask(rank_pool, tmp_path):
    rank_pool(1).run(train_with_umask, 0o027, tmp_path)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("checkpoints/*/*")} == {0o640}
