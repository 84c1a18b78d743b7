"""Adapts any causal model of transformers to the loss interface that `evaluate_model` expects."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from ds_lowrank.errors import UserError
from ds_lowrank.model.loss import IGNORE_INDEX, shift_labels
from ds_lowrank.pretrained.source import get_max_seq_len


class SummedLossAdapter(nn.Module):
    """Returns the summed cross-entropy, computed from the logits because models reduce their losses differently."""

    def __init__(self, model: Any, seq_len: int) -> None:
        super().__init__()
        if seq_len > get_max_seq_len(model):
            raise UserError(f"--seq-len {seq_len} exceeds the model's {get_max_seq_len(model)} positions.")
        self.model, self.get_input_embeddings = model, model.get_input_embeddings

    def forward(
        self, input_ids: Tensor, labels: Tensor, document_lengths: list[list[int]] | None = None, **_: Any
    ) -> CausalLMOutput:
        total = torch.zeros((), dtype=torch.float64, device=input_ids.device)
        document_lengths = document_lengths or [[input_ids.shape[1]]] * len(input_ids)
        for sequence, targets, lengths in zip(input_ids, shift_labels(labels), document_lengths, strict=True):
            for ids, document_targets in zip(sequence.split(lengths), targets.split(lengths), strict=True):
                logits = self.model(input_ids=ids[None], use_cache=False).logits[0]  # large, so one document at a time
                total += F.cross_entropy(logits.float(), document_targets, ignore_index=IGNORE_INDEX, reduction="sum")
        return CausalLMOutput(loss=total)
