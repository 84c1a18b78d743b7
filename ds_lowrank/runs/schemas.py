"""The keys that the report requires of each record, so that a corrupt file is rejected before anything is plotted."""

from functools import cache
from typing import Annotated, Any, NotRequired, Required, TypedDict

from pydantic import Field, TypeAdapter, ValidationError

from ds_lowrank.errors import UserError

SITES = ("q", "k", "v", "o", "gate", "up", "down")  # as in the model, which would import torch

_MAX_MAGNITUDE = 1e39  # above any float32, and far below the values that overflow a plot's axis
Number = Annotated[float, Field(ge=-_MAX_MAGNITUDE, le=_MAX_MAGNITUDE, allow_inf_nan=False)] | None
NonNegativeFloat = Annotated[float, Field(ge=0, le=_MAX_MAGNITUDE, allow_inf_nan=False)]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**63)]
Betas = Annotated[list[Number], Field(min_length=len(SITES), max_length=len(SITES))]


class Memory(TypedDict, total=False):
    peak_bytes: NonNegativeFloat | None
    traced_peak_bytes: NonNegativeFloat | None
    checkpoint_peak_bytes: NonNegativeFloat | None
    full_rank_checkpoint_peak_bytes: NonNegativeFloat | None
    unsharded_peak_bytes: NonNegativeFloat | None
    activation_bytes: NonNegativeFloat | None
    traced_activation_bytes: NonNegativeFloat | None
    checkpoint_activation_bytes: NonNegativeFloat | None
    full_rank_checkpoint_activation_bytes: NonNegativeFloat | None
    reserved_bytes: NonNegativeFloat | None
    nvml_bytes: NonNegativeFloat | None
    rss_bytes: NonNegativeFloat | None
    how: dict[str, str | None]


class Evaluation(TypedDict):
    loss: Number
    perplexity: float | None
    bits_per_byte: float | None
    tokens: NonNegativeInt


class Validation(Evaluation):
    sources: NotRequired[dict[str, Evaluation]]


class Step(TypedDict, total=False):
    step: Required[NonNegativeInt]
    tokens: Required[NonNegativeInt]
    loss: Required[Number]
    memory: Required[Memory]
    tokens_per_second: NonNegativeFloat | None
    skipped: bool
    reconstruction_error: NonNegativeFloat | None
    refreshes: NonNegativeInt | None
    validation: Validation | None
    betas: list[Betas] | None
    lr: NonNegativeFloat | None
    grad_norm: NonNegativeFloat | None


class Prediction(TypedDict):
    peak_bytes: NonNegativeFloat
    phase: str
    items: dict[str, Number]
    host_bytes: NotRequired[NonNegativeFloat | None]


class Summary(TypedDict):
    model: str
    vocab_size: NonNegativeInt
    seq_len: NonNegativeInt
    micro_batch: NonNegativeInt
    accumulation: NonNegativeInt
    offload: list[str]
    world_size: NonNegativeInt
    device: str
    precision: str
    optimizer: NotRequired[str]
    zero_stage: NonNegativeInt


class Variant(TypedDict):
    variant: str
    how: Annotated[str, Field(pattern=r"^\w")]
    peak_bytes: NonNegativeFloat | None
    activation_bytes: NonNegativeFloat | None
    tokens_per_second: NonNegativeFloat | None
    gradient_error: float | None
    traced: NotRequired[Prediction | None]
    status: Annotated[str, Field(default="failed")]
    error: NotRequired[str]


class Profile(TypedDict):
    settings: Summary
    hardware: str | None
    rows: Annotated[list[Variant], Field(min_length=1)]
    command: NotRequired[str]


class Trial(TypedDict, total=False):
    number: Required[NonNegativeInt]
    changes: Required[dict[str, Any]]
    status: Required[str]
    settings: Summary
    needed_bytes: NonNegativeFloat | None
    tokens_per_second: NonNegativeFloat | None
    error: str
    stderr: str


class Best(TypedDict):
    budget_bytes: NonNegativeFloat
    number: NonNegativeInt | None
    ds_config: str | None


class Sweep(TypedDict):
    hardware: str | None
    trials: list[Trial]
    best: list[Best]
    front: list[NonNegativeInt]


_adapter = cache(TypeAdapter)


def validate_record(schema: type, content: Any, source: object) -> dict[str, Any]:
    """Validate `content` against `schema`, and return the declared keys. `source` names the record in errors."""
    try:
        return _adapter(schema).validate_python(content, strict=True)
    except ValidationError as error:
        detail = error.errors()[0]
        location = ".".join(map(str, detail["loc"])) or "the record"
        raise UserError(f"{source} is corrupt at {location}: {detail['msg']}.") from None
