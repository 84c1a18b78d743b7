"""The settings of ds-lowrank. Each is a flag and, in `JobConfig`, also a key of a ds_config's "lowrank" block."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, ValidationError

from ds_lowrank.errors import UserError, format_suggestion


def _require_unit(size: object) -> object:
    if not isinstance(size, ByteSize) and not str(size).strip()[-1:].isalpha():
        raise ValueError(f"{size} is ambiguous; give a unit, as in {size}GiB or {size}GB")
    return size


def _to_tuple(value: object) -> object:
    return (value,) if isinstance(value, str) else value


Size = Annotated[ByteSize, BeforeValidator(_require_unit), Field(gt=0)]
Names = Annotated[tuple[str, ...], BeforeValidator(_to_tuple)]
Count = Annotated[int, Field(ge=1, le=1 << 24)]
Steps = Annotated[int, Field(ge=1, le=10**9)]
NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Precision = Literal["fp32", "bf16", "bf16-lean", "autocast", "fp16"]
# The ds_config keys that a flag overrides.
FLAG_OF_KEY = {
    "optimizer.type": "optimizer",
    "optimizer.params.lr": "lr",
    "optimizer.params.weight_decay": "weight_decay",
    "gradient_clipping": "clip",
    "zero_optimization.stage": "zero_stage",
    "train_micro_batch_size_per_gpu": "micro_batch",
    "train_batch_size": "global_batch",
}


def format_flag(name: str) -> str:
    return {"deepspeed_config": "--deepspeed_config", "as_json": "--json"}.get(name, "--" + name.replace("_", "-"))


class Settings(BaseModel):
    """Immutable, validated settings. The docstring of each field is its text in --help."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)
    # Flags that a subcommand accepts but omits from --help. Only runs of 0.2.0 need this one, and they store it.
    hidden_flags: ClassVar[frozenset[str]] = frozenset({"reading_version"})

    @classmethod
    def from_values(cls, **values: Any) -> Self:
        """Construct an instance from `values`, or raise a UserError that names the invalid flag."""
        try:
            return cls(**values)
        except ValidationError as error:
            detail = error.errors()[0]
            name = str(detail["loc"][0])
            if detail["type"] == "extra_forbidden":
                raise UserError(f"There is no setting {name!r}.{format_suggestion(name, cls.model_fields)}") from None
            suffix = "" if detail["type"] in ("missing", "value_error") else f" (got {detail['input']!r})"
            raise UserError(f"{format_flag(name)}: {detail['msg'].removeprefix('Value error, ')}{suffix}.") from None

    def get_explicit_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}

    def select_fields[S: Settings](self, target: type[S]) -> S:
        """Return an instance of `target` with the explicit values of the fields that it declares."""
        values = self.get_explicit_values()
        return target.from_values(**{name: values[name] for name in values if name in target.model_fields})

    def with_overrides(self, **values: Any) -> Self:
        return self.from_values(**(self.get_explicit_values() | values))


class ModelSelectionConfig(Settings):
    """Which model is trained."""

    model: str = "crnet-tiny"
    """A preset such as crnet-350m or cola-olmo-190m, a JSON file of config fields, or a Llama, OLMo or Qwen3
    config.json as a file, a directory or a hub name"""
    set: Names = ()
    """Config fields to change, as FIELD=VALUE: rank=192 num_hidden_layers=12"""


class DataSourceConfig(Settings):
    """How text is read and tokenized."""

    data: Names = ("demo",)
    """Files, directories, globs, a directory made by `prepare`, or a hub name"""
    tokenizer: str | None = None
    """A transformers tokenizer, or `bytes`. Default: the prepared directory's, else bytes"""
    text_column: str | None = None
    """The column or key that holds the text. Default: text"""
    whole_files: bool = True
    """Each .txt or .md file is one document, kept as written. With --no-whole-files, each line is one"""
    token_dtype: Literal["uint16", "uint32"] | None = None
    """The type of token files that have no header or index"""
    split: str | None = None
    """The split of a dataset, on the hub or in a directory. Default: train, and a held-out one to validate on"""
    stream: bool = False
    """Tokenize local text on demand, with no cache"""
    reading_version: int = Field(default=2, ge=1, le=2)
    """1 reads data as release 0.2.0 did, which its runs keep when they resume"""


class DataConfig(DataSourceConfig):
    """The training and validation data."""

    weights: tuple[float, ...] = ()
    """Each --data source's fraction of the tokens, in order: 70 30, or 0.7 0.3. Default: by their sizes"""
    seq_len: int = Field(default=256, ge=2, le=1 << 24)
    """Sequence length, in tokens"""
    padded: bool = False
    """One padded document per sequence, as in the papers, instead of packing"""
    mask_documents: bool = False
    """In packed sequences, attention and positions restart at each document"""
    eval_data: Names = ()
    """Validation data, in any form that --data takes. Its files are excluded from training"""
    eval_every: Steps = 500
    """Steps between validations; there is also one at the end"""
    eval_tokens: Steps = 10_000_000
    """The maximum number of tokens per validation, divided among its sources"""


class MemoryConfig(Settings):
    """The batch sizes, precision and memory use of a step."""

    deepspeed_config: str = "zero2"
    """A ds_config file, or a bundled one: zero0 to zero3, zero2-offload, zero3-offload, zero3-lean, or a recipe"""
    micro_batch: Count | None = None
    """Sequences per device and micro-batch. Default: the ds_config's, else what fills the GPU, or up to 8 on a CPU"""
    global_batch: Count | None = None
    """Sequences per optimizer step, over all ranks. Default: the ds_config's, else --micro-batch, or 8, per rank"""
    zero_stage: int | None = Field(default=None, ge=0, le=3)
    """Overrides the ds_config's stage"""
    precision: Precision | None = None
    """Overrides the ds_config's precision. Where that is "auto": bf16 on a GPU, fp32 on a CPU"""
    recompute: Literal["none", "checkpoint", "lowrank"] | None = None
    """Which activations are saved for backward. Default: lowrank, or checkpoint for a full-rank model"""
    checkpoints: int | None = Field(default=None, ge=0)
    """Activation checkpoints that lowrank keeps to save time. Default: one per 16 CR-Net layers in fp32, else 48"""
    tile_tokens: Count | None = None
    """The maximum number of tokens that lowrank processes at once. Default: by the model's width"""
    compile: bool | None = None
    """Fuse pointwise operations with torch.compile. Default: if the run is long enough to amortize compilation"""
    cuda_graphs: bool | None = None
    """Replay each micro-batch as CUDA graphs. Default: on a GPU, where the layout allows. A CPU emulates them"""
    offload_codes: bool = False
    """Keep the saved low-rank activations (X·A) in host memory"""
    budget: Size | None = None
    """Choose the fastest settings that fit this much memory per device, such as 24GiB"""


class OptimizationConfig(Settings):
    """The optimizer and its schedule."""

    steps: Steps = 200
    """Optimizer steps"""
    optimizer: Literal["adamw", "muon"] | None = None
    """Default: the ds_config's, else muon where a step has 16 × hidden_size tokens or more, else adamw"""
    lr: NonNegativeFloat | None = None
    """The peak learning rate. Default: the ds_config's, else up to 3e-3 for adamw and 1.6e-2 for muon, by width;
    a tenth of adamw's with --init-from, unless it is inherited from the source run"""
    lr_factor: NonNegativeFloat | None = None
    """Multiplies the learning rate of the factors A and B. Default: 0.25 for crnet, 1 for cola"""
    schedule: Literal["cosine", "wsd", "linear", "constant"] = "cosine"
    """After the warm-up: cosine decay to a tenth, warmup-stable-decay, linear decay to 0, or constant"""
    warmup_steps: int | None = Field(default=None, ge=0)
    """Default: a tenth of --steps"""
    decay_steps: Steps | None = None
    """The last steps of wsd, in which the learning rate decays. Default: a fifth of --steps"""
    weight_decay: NonNegativeFloat | None = None
    """On matrices, never on β or norms. Default: the ds_config's, else 0.01"""
    decay_embeddings: bool = True
    """Whether weight decay applies to the embedding"""
    clip: NonNegativeFloat | None = None
    """The maximum gradient norm, or 0 for no clipping. Default: the ds_config's, else 1"""


class RunConfig(Settings):
    """How a run starts, saves and stops."""

    init_from: str | None = Field(default=None, min_length=1)
    """Start from the weights of a run, a checkpoint, an export, or a transformers directory or hub name"""
    continue_data: bool = False
    """With --init-from a run: read its data, from where its checkpoint stopped"""
    fit_tokens: Count = 16_384
    """With --init-from a full-rank model: the training tokens on which a CR-Net's A and B are fitted"""
    seed: int = Field(default=0, ge=0, lt=1 << 63)
    """Fixes the initial weights and the order of the data"""
    save_every: Steps = 500
    """Steps between checkpoints; there is also one at the end, and on a signal or an error"""
    keep: Count = 2
    """How many checkpoints to keep"""
    keep_every: Steps | None = None
    """Also save at each multiple of this many steps, and never prune those checkpoints"""
    max_skipped: Count = 10
    """Stop after this many consecutive non-finite steps"""
    hang_seconds: Count = 2400
    """End the job, and report the rank that hangs, after this many seconds without progress"""


# The headings of --help.
TOPICS: dict[type[Settings], str] = {
    ModelSelectionConfig: "model",
    DataConfig: "data",
    OptimizationConfig: "optimizer and schedule",
    MemoryConfig: "memory and layout",
    RunConfig: "starting, saving and stopping",
}
_STEP_COST_SETTINGS = {"data", "tokenizer", "seq_len", "mask_documents", "optimizer", "steps", "init_from"}


class JobConfig(RunConfig, OptimizationConfig, MemoryConfig, DataConfig, ModelSelectionConfig):
    """What `train` does. `plan`, `profile` and `sweep` take the same flags."""


class TrainArguments(JobConfig):
    output: Path
    """The run directory. If it holds a run, that resumes and keeps every setting that is not given"""
    print_every: Steps = 1
    """Steps between the lines of piped output. metrics.jsonl has every step"""
    dry_run: bool = False
    """Check the settings and the data, show the effective config, and train nothing"""
    world_size: int | None = Field(default=None, ge=1, le=1 << 16)
    """With --dry-run: the number of ranks to check the settings for"""


class TableArguments(Settings):
    as_json: bool = False
    """Print JSON instead of a table"""


class PlanArguments(TableArguments, JobConfig):
    """A job, and the devices to plan it for."""

    # Memory and speed do not depend on these. They are accepted in order to be copied to the output ds_config.
    hidden_flags = frozenset(
        {*DataConfig.model_fields, *OptimizationConfig.model_fields, *RunConfig.model_fields} - _STEP_COST_SETTINGS
    )

    world_size: int = Field(default=1, ge=1, le=1 << 16)
    """The number of ranks"""
    device: Literal["cpu", "cuda"] | None = None
    """Default: what this machine has"""
    card: str | None = None
    """A GPU whose memory and speed to assume, such as h100, a100 or rtx4090. Default: this machine's"""


class TrialArguments(PlanArguments):
    """A job whose variants `profile` and `sweep` measure in trials."""

    betas: tuple[float, float] = (0.2, 1.0)
    """The range from which a trial draws β; replay, and so speed, depends on it"""
    timed_steps: Count = 3
    """The minimum number of steps that a trial times, after two warm-up steps"""
    trial_seconds: Count = 900
    """The timeout of one trial, in seconds"""
