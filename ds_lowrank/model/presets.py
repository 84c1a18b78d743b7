"""Named model sizes: `<projection>-<size>` for llama and `<projection>-olmo-<size>` for olmo."""

from typing import Any, NamedTuple

from .errors import UserError, format_suggestion
from .kinds import PROJECTIONS


class ModelSize(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    layers: int
    cola_rank: int
    crnet_rank: int
    vocab_size: int


SIZES = {
    "tiny": ModelSize(128, 352, 4, 6, 32, 32, 320),
    "60m": ModelSize(512, 1376, 8, 8, 128, 96, 32_000),
    "130m": ModelSize(768, 2048, 12, 12, 256, 224, 32_000),
    "350m": ModelSize(1024, 2736, 16, 24, 256, 224, 32_000),
    "1b": ModelSize(2048, 5472, 32, 24, 512, 448, 32_000),
    "7b": ModelSize(4096, 11008, 32, 32, 1024, 960, 32_000),
    "13b": ModelSize(5120, 13824, 40, 40, 1280, 1216, 32_000),
    "olmo-tiny": ModelSize(128, 512, 4, 4, 32, 32, 320),
    "olmo-60m": ModelSize(384, 1536, 8, 8, 96, 64, 100_352),
    "olmo-190m": ModelSize(768, 3072, 12, 12, 192, 160, 100_352),
    "olmo-1b": ModelSize(2048, 8192, 16, 16, 512, 448, 100_352),
}
PRESETS = tuple(f"{projection}-{size}" for projection in PROJECTIONS for size in SIZES)


def get_preset_fields(name: str) -> dict[str, Any]:
    """Return the `LowRankConfig` fields of the preset `name`, which is case-insensitive."""
    if name.lower() not in PRESETS:
        raise UserError(
            f"There is no preset {name!r}.{format_suggestion(name, PRESETS)} A preset is <projection>-<size>, with "
            f"one of {', '.join(PROJECTIONS)} and one of {', '.join(SIZES)}."
        )
    projection, size_name = name.lower().split("-", 1)
    size = SIZES[size_name]
    return {
        "projection": projection,
        "family": "olmo" if size_name.startswith("olmo") else "llama",
        "hidden_size": size.hidden,
        "intermediate_size": size.intermediate,
        "num_attention_heads": size.heads,
        "num_hidden_layers": size.layers,
        "vocab_size": size.vocab_size,
        "rank": {"cola": size.cola_rank, "crnet": size.crnet_rank}.get(projection),
    }
