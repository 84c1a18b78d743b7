"""The guard: finds where inverting would amplify rounding error too much, and schedules a replay there instead.

With R[j, l] the largest |Y_j| / |Y_l| over tokens, inverting from an exact Y_top down to Y_l amplifies rounding by

    the root sum of squares, over j from l + 1 to top, of  R[j, l] / |c_(l+1) ··· c_j|.

The residual follows the same formula with c = 1, plus each subtracted output's amplification times its norm over |X|.
A *refresh* restores a value from a checkpoint or by replay. Sublayer 2·l is layer l's attention, and 2·l + 1 its MLP.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_lowrank.model import SITES, LowRankConfig
from ds_lowrank.model.attention import Attention

FP32_ROUNDING = 2.0**-24
SQUARED_NORM_FLOOR = 1e-30
SUBLAYER_SITES = (SITES[:4], SITES[4:])
GRAPH_MARGIN = 4.0  # for the schedule captured in a CUDA graph, which then stays safe for hundreds of steps
_MAX_SAFE_LOGIT = 8.0  # attention multiplies an error in q or k by the magnitude of its logits
_MIN_LIMIT = 4.0


def get_amplification_limit(dtype: torch.dtype) -> float:
    """Return the allowed reconstruction error in fp32 roundings, which is far below the rounding error of `dtype`."""
    return {torch.bfloat16: 2.0**12, torch.float16: 2.0**10}.get(dtype, 2.0**8)


class NormStatistics(NamedTuple):
    """The input of `make_schedule`. The first three fields are logarithms of ratios, each the maximum over tokens."""

    outputs: np.ndarray  # [site, j, l]: |Y_j| / |Y_l|
    residuals: np.ndarray  # [j, k]: |X_j| / |X_k|, where X_k enters sublayer k
    added: np.ndarray  # [j, k]: |output of sublayer j| / |X_k|
    factors: np.ndarray  # [site, l]: log |c_l|, and 0 for layer 0
    logits: np.ndarray  # [l]: log of the largest attention logit that the norms of q and k allow in an average head


class NormTables(NamedTuple):
    """The fields of NormStatistics on the device, flattened and concatenated so that one copy reads them."""

    values: Tensor
    shapes: list[torch.Size]

    def read_statistics(self) -> NormStatistics:
        parts = self.values.cpu().double().split([shape.numel() for shape in self.shapes])
        return NormStatistics(*(part.view(shape).numpy() for part, shape in zip(parts, self.shapes, strict=True)))


@dataclass
class ReplaySchedule:
    """The values that backward refreshes instead of inverting."""

    # Maps (site, l) to the first layer of the replay that rebuilds Y_l. The value l + 1 means a checkpoint at l.
    replay_starts: dict[tuple[str, int], int] = field(default_factory=dict)
    refreshed_sublayers: set[int] = field(default_factory=set)  # whose input X is refreshed, not subtracted
    refresh_count: int = 0  # excludes the refreshes that only copy a checkpoint

    def count_replays(self) -> tuple[int, int]:
        """Return `refresh_count`, and the number of replayed layers summed over the streams."""
        layer_count = sum(last + 1 - first for (_, last), first in self.replay_starts.items())
        return self.refresh_count, layer_count

    def to_tensor(self) -> Tensor:
        """Serialize as [refresh count, sublayer count, *sublayers, then each replay's site index, last and first]."""
        values = [self.refresh_count, len(self.refreshed_sublayers), *sorted(self.refreshed_sublayers)]
        for (site, last), first in self.replay_starts.items():
            values += [SITES.index(site), last, first]
        return torch.tensor(values, device="cpu")

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "ReplaySchedule":
        refresh_count, sublayer_count, *values = tensor.tolist()
        replay_starts = {(SITES[site], last): first for site, last, first in batched(values[sublayer_count:], 3)}
        return cls(replay_starts, set(values[:sublayer_count]), refresh_count)


class NormRecorder:
    """Records each token's squared norm in every stream and in the residual during forward."""

    def __init__(self, config: LowRankConfig, token_count: int, device: torch.device) -> None:
        self._config, layer_count = config, config.num_hidden_layers
        stream_count = len(SITES) if config.kind.cross_layer else 0
        self.outputs = torch.empty(layer_count, stream_count, token_count, device=device, dtype=torch.float32)
        self.residuals = self.outputs.new_empty(2 * layer_count + 1, token_count)
        self.added = self.outputs.new_empty(2 * layer_count, token_count)
        self.factors: list[Tensor] = []  # c, from the second layer on
        self._qk_weights: list[Tensor] = []

    def record_outputs(self, sublayer: int, sums: Tensor) -> None:
        """Record the squared norms that the stream passes wrote to `sums` [sites, blocks, tokens]."""
        first = len(SUBLAYER_SITES[0]) if sublayer % 2 else 0
        torch.sum(sums.float(), 1, out=self.outputs[sublayer // 2, first : first + len(sums)])

    def record_qk_weights(self, attention: Attention) -> None:
        """Record the weights of the QK norms, if any, since they bound the attention logits."""
        if attention.q_norm is not None and attention.k_norm is not None:
            self._qk_weights.append(torch.cat((attention.q_norm.weight, attention.k_norm.weight)))

    def compute_tables(self, layer_count: int) -> NormTables:
        """Return the tables of the first `layer_count` layers without a sync. Overwrites the recorded norms."""
        outputs = self.outputs[:layer_count].transpose(0, 1)
        residuals, added = self.residuals[: 2 * layer_count + 1], self.added[: 2 * layer_count]
        for squares in (outputs, residuals, added):
            squares.add_(SQUARED_NORM_FLOOR).log_().mul_(0.5)
        factors = torch.stack([outputs.new_ones(len(outputs)), *self.factors[: layer_count - 1]], 1)
        tables = [
            self._compute_max_ratios(outputs, outputs),
            self._compute_max_ratios(residuals, residuals),
            self._compute_max_ratios(added, residuals),
            factors.float().abs().log(),
            self._estimate_logits(outputs),
        ]
        flat = torch.cat([table.flatten() for table in tables]).nan_to_num(torch.inf, torch.inf)
        return NormTables(flat, [table.shape for table in tables])

    def _compute_max_ratios(self, numerators: Tensor, denominators: Tensor) -> Tensor:
        """Return the maximum log ratio [..., j, k] from log norms [..., j, tokens] and [..., k, tokens].

        Chunks of k limit the temporary memory to that of two residuals.
        """
        chunk_size = max(1, 2 * self._config.hidden_size // max(1, numerators.shape[:-1].numel()))
        chunks = denominators.split(chunk_size, -2)
        return torch.cat([(numerators.unsqueeze(-2) - chunk.unsqueeze(-3)).amax(-1) for chunk in chunks], -1)

    def _estimate_logits(self, outputs: Tensor) -> Tensor:
        config, layer_count = self._config, outputs.shape[1]
        if self._qk_weights:
            weights = self._qk_weights[:layer_count]
            return 2 * torch.stack(weights).float().abs().amax(1).log() + math.log(config.head_dim) / 2
        mean_head_count = math.sqrt(config.num_attention_heads * (config.num_key_value_heads or 1))
        return outputs[:2].amax(-1).sum(0) - math.log(mean_head_count * math.sqrt(config.head_dim))


@np.errstate(all="ignore")
def make_schedule(
    statistics: NormStatistics,
    checkpoints: Collection[int],
    limit: float,
    limit_by_logits: bool,
    margin: float = 1.0,
    base: ReplaySchedule | None = None,
) -> ReplaySchedule:
    """Visit the sublayers in backward order, and refresh each value as late as possible, where replay is shortest.

    checkpoints: the layers whose outputs are saved.
    limit: the largest allowed amplification.
    limit_by_logits: whether large logits lower `limit` for q and k. Not needed in 16 bits, whose rounding dominates.
    margin: divides the limits, so that the schedule is also safe for later batches.
    base: the result contains every refresh of `base`, and so equals it if and only if `base` is safe for `statistics`.
    """
    stream_count, layer_count, _ = statistics.outputs.shape
    gain = np.cumsum(statistics.factors, 1)
    # carry[site, j, l] is |Y_j| / |Y_l| after the recurrence or its inverse has propagated Y_j to layer l.
    carry = np.exp(statistics.outputs - gain[:, :, None] + gain[:, None, :])
    squared = np.cumsum(np.tril(carry, -1) ** 2, 1)  # [site, top, l]: the amplification, squared
    residuals, added = np.exp(2 * statistics.residuals), np.exp(2 * statistics.added)
    qk_limits = np.clip(limit * _MAX_SAFE_LOGIT / np.exp(statistics.logits), min(limit, _MIN_LIMIT), limit)

    schedule, base = ReplaySchedule(), base or ReplaySchedule()
    top = dict.fromkeys(SITES, layer_count - 1)  # the lowest layer at which each stream was exact
    residual_top = 2 * layer_count
    subtracted = np.zeros(2 * layer_count)  # the squared amplification of each sublayer's output when it was subtracted
    for sublayer in reversed(range(2 * layer_count)):
        layer, sites = sublayer // 2, SUBLAYER_SITES[sublayer % 2]
        if stream_count:
            subtracted[sublayer] = squared[SITES.index(sites[-1]), top[sites[-1]], layer]
        span = slice(sublayer, residual_top)
        residual = residuals[1:][span, sublayer].sum() + subtracted[span] @ added[span, sublayer]
        is_checkpoint = sublayer == 0 or (sublayer % 2 == 0 and layer - 1 in checkpoints)
        is_safe = residual <= (limit / margin) ** 2  # False for NaN
        if is_checkpoint or sublayer in base.refreshed_sublayers or not is_safe:
            schedule.refreshed_sublayers.add(sublayer)
            residual_top = sublayer
            if not is_checkpoint:  # replaying X leaves o and down exact too
                top["o"] = layer
                top["down"] = layer if sublayer % 2 else layer - 1
                schedule.refresh_count += 1
        if not stream_count or layer == 0:
            continue
        for site in sites:
            index, previous = SITES.index(site), layer - 1
            is_checkpoint = previous in checkpoints
            allowed = qk_limits[previous] if limit_by_logits and site in ("q", "k") else limit
            base_start = base.replay_starts.get((site, previous))
            is_safe = squared[index, top[site], previous] <= (allowed / margin) ** 2
            if is_checkpoint or base_start is not None or not is_safe:
                negligible = np.flatnonzero(carry[index, :previous, previous] <= FP32_ROUNDING / margin**2).tolist()
                starts = [1 + lower for lower in (-1, *negligible, *checkpoints) if lower <= previous]
                schedule.replay_starts[site, previous] = base_start if base_start in starts else max(starts)
                top[site] = previous
                schedule.refresh_count += 0 if is_checkpoint else 1
    return schedule
