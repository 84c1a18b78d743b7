"""Patches of transformers' classes. `registration.py` has the one that must not import torch."""

from functools import wraps
from typing import Any

from transformers import TrainingArguments

from ds_lowrank.distributed import process_group


def patch_training_arguments() -> None:
    """Make `TrainingArguments(deepspeed=...)` initialize the process group through `init_distributed`.

    transformers initializes the group before any code of this package runs. Unpatched, it would compile an unused
    op, listen on every network interface and require a launcher.
    """
    original_post_init = TrainingArguments.__post_init__

    @wraps(original_post_init)
    def run_post_init(arguments: Any) -> None:
        if arguments.deepspeed:
            process_group.init_distributed()
        original_post_init(arguments)

    TrainingArguments.__post_init__ = run_post_init
