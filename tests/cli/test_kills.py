from benchmarks.random_kills import build_argv, kill_repeatedly
from tests.cli.support import run_main_in_rank
from tests.training.support import assert_same_run

STEPS = 40


def test_run_killed_in_step_and_in_save_equals_uninterrupted_run(rank_pool, tmp_path):
    assert kill_repeatedly(tmp_path / "killed", STEPS, kill_count=2, world_size=1) == 1
    for name in ("killed", "uninterrupted"):
        assert rank_pool(1).run(run_main_in_rank, build_argv(tmp_path / name, STEPS)) == 0
    assert_same_run(tmp_path / "killed", tmp_path / "uninterrupted")
