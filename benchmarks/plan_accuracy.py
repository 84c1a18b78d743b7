"""Predicted against measured memory over seeded random jobs: python -m benchmarks.plan_accuracy FIRST_SEED COUNT"""

import os
import sys

from tests.planning.support import measure_and_predict, sample_job
from tests.ranks import RankPool


def main(first_seed: int, job_count: int) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    pools, peaks, activations = {world_size: RankPool(world_size) for world_size in (1, 2)}, [], []
    try:
        for seed in range(first_seed, first_seed + job_count):
            world_size, job = sample_job(seed)
            peak, activation, predicted = pools[world_size].run(measure_and_predict, job)
            peaks.append(predicted.peak_bytes / peak - 1)
            activations.append(predicted.activation_bytes / activation - 1)
            result = f"peak {peaks[-1]:+.1%} of {peak / 2**20:.1f} MiB, activations {activations[-1]:+.1%}"
            names = ("model", "deepspeed_config", "precision", "recompute", "micro_batch", "seq_len")
            print(f"{seed}: {result}", world_size, *(job[name] for name in names), predicted.phase, flush=True)
    finally:
        for pool in pools.values():
            pool.close()
    for name, errors in (("peak", peaks), ("activations", activations)):
        accurate_count = sum(abs(error) <= 0.05 for error in errors)
        print(f"{name}: {min(errors):+.1%} to {max(errors):+.1%}, {accurate_count} of {job_count} within 5%")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
