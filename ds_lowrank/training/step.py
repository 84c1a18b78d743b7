"""One optimizer step over a global batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ds_lowrank.distributed import process_group
from ds_lowrank.inference.evaluate import build_model_inputs, count_predicted_tokens


def accumulate_gradients(
    engine: Any, local_sequences: np.ndarray, target_count: int, separator: int | None = None
) -> Tensor:
    """Run forward and backward over `local_sequences` [sequences, seq_len]. The next `engine.step()` then updates.

    Returns this rank's term of the mean loss. `target_count` counts the loss tokens of the global batch, so that all
    tokens have equal weight on every rank. `separator` is the id that ends a masked document.
    """
    accumulation = engine.gradient_accumulation_steps()
    micro_batch_count = process_group.get_world_size() * accumulation  # DeepSpeed averages over these
    losses: list[Tensor] = []
    for micro_batch in np.split(local_sequences, accumulation):
        if losses:
            engine.step()  # only advances DeepSpeed's micro-batch counter
        inputs = build_model_inputs(micro_batch, engine.device, separator)
        loss = engine(**inputs, use_cache=False, num_items_in_batch=target_count / micro_batch_count).loss
        engine.backward(loss)
        losses.append(loss.detach())
        process_group.record_heartbeat()
    return torch.stack(losses).double().sum() / micro_batch_count


def run_step(engine: Any, sequences: np.ndarray, separator: int | None = None) -> float:
    """Run one optimizer step on `sequences` [global_batch, seq_len], and return this rank's term of the mean loss."""
    local_sequences = sequences[process_group.get_rank() :: process_group.get_world_size()]
    local_loss = accumulate_gradients(engine, local_sequences, count_predicted_tokens(sequences, separator), separator)
    engine.step()
    return local_loss.item()
