"""The properties of each projection kind and each decoder family."""

from typing import Literal, NamedTuple


class ProjectionKind(NamedTuple):
    """Every kind is Y_l = c·Y_(l−1) + activation(X·A)·B, with some terms omitted."""

    factored: bool = False  # has the factors A and B instead of one full-rank weight
    cross_layer: bool = False  # adds β times the output of the same projection in the previous layer
    nonlinear: bool = False  # applies SiLU between A and B


class Family(NamedTuple):
    pre_norm: bool  # the norm comes before each sublayer; otherwise it is on the sublayer's output
    qk_norm: Literal["all heads", "each head"] | None
    rope_theta: float
    rms_norm_eps: float


PROJECTIONS = {
    "full": ProjectionKind(),
    "cola": ProjectionKind(factored=True, nonlinear=True),
    "crnet": ProjectionKind(factored=True, cross_layer=True),
}
FAMILIES = {
    "llama": Family(pre_norm=True, qk_norm=None, rope_theta=10_000.0, rms_norm_eps=1e-6),
    "olmo": Family(pre_norm=False, qk_norm="all heads", rope_theta=500_000.0, rms_norm_eps=1e-5),
    "qwen3": Family(pre_norm=True, qk_norm="each head", rope_theta=1_000_000.0, rms_norm_eps=1e-6),
}

FULL, SLIDING = "full_attention", "sliding_attention"


def get_layer_types(layer_count: int, sliding: bool) -> list[str]:
    """As in OLMo 3, a sliding window applies to three layers of every four."""
    return [SLIDING if sliding and index % 4 < 3 else FULL for index in range(layer_count)]


def has_default_layer_types(layer_types: object, sliding: bool) -> bool:
    return isinstance(layer_types, list) and layer_types == get_layer_types(len(layer_types), sliding)
