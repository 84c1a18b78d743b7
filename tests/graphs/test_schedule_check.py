"""The check of a captured replay schedule, against the definition of the amplification."""

import numpy as np
import pytest

from ds_lowrank.model import SITES
from ds_lowrank.recompute.guard import FP32_ROUNDING, NormStatistics, ReplaySchedule, make_schedule

LAYERS, LIMIT = 16, 2.0**12


def make_statistics(log_factors, log_norms):
    outputs = log_norms[:, :, None] - log_norms[:, None, :]
    residuals, added = np.zeros((2 * LAYERS + 1,) * 2), np.full((2 * LAYERS, 2 * LAYERS + 1), -30.0)
    return NormStatistics(outputs, residuals, added, log_factors, np.zeros(LAYERS))


def is_safe_by_definition(schedule, log_factors, log_norms):
    for site, factors, norms in zip(SITES, np.exp(log_factors), np.exp(log_norms), strict=True):
        top = LAYERS - 1
        for layer in reversed(range(LAYERS - 1)):
            if (first := schedule.replay_starts.get((site, layer))) is not None:
                top = layer
                if first and norms[first - 1] * factors[first : layer + 1].prod() / norms[layer] > FP32_ROUNDING:
                    return False
            terms = [norms[j] / norms[layer] / factors[layer + 1 : j + 1].prod() for j in range(layer + 1, top + 1)]
            if np.linalg.norm(terms) > LIMIT:
                return False
    return True


@pytest.mark.parametrize("seed", range(4))
def test_schedule_check_matches_definition(seed):
    rng, results = np.random.default_rng(seed), set()
    log_factors = np.log(rng.uniform(0.01, 0.8, (len(SITES), LAYERS))) * (np.arange(LAYERS) > 0)
    log_norms = rng.normal(0, 0.5, (len(SITES), LAYERS))
    schedule = make_schedule(make_statistics(log_factors, log_norms), (), LIMIT, limit_by_logits=False, margin=4)
    assert ReplaySchedule.from_tensor(schedule.to_tensor()) == schedule
    for drift in np.linspace(0, 0.8, 16):
        factors = log_factors + drift * rng.normal(size=log_factors.shape) * (np.arange(LAYERS) > 0)
        statistics = make_statistics(factors, log_norms)
        is_safe = make_schedule(statistics, (), LIMIT, limit_by_logits=False, base=schedule) == schedule
        assert is_safe == is_safe_by_definition(schedule, factors, log_norms)
        results.add(is_safe)
    assert results == {True, False}
