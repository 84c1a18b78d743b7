"""Token-weighted perplexity and bits per byte, the same for any batch size and number of ranks."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ds_lowrank.data import PADDING, check_vocabulary
from ds_lowrank.data.documents import get_document_lengths, make_labels
from ds_lowrank.data.validation import Batch, SourceBatches
from ds_lowrank.distributed import process_group
from ds_lowrank.errors import UserError
from ds_lowrank.reporting.formatting import format_evaluation


def build_model_inputs(sequences: np.ndarray, device: torch.device, separator: int | None = None) -> dict[str, Any]:
    """Return the model's keyword arguments on `device` for the token ids `sequences` [batch_size, seq_len].

    `separator` is the end-of-text id if documents are masked from each other, and otherwise None. Padding is on the
    right, where causal attention never reads it, so no attention mask is needed.
    """
    labels = torch.from_numpy(sequences).to(device, torch.int64, non_blocking=True)
    inputs: dict[str, Any] = {"input_ids": labels.clamp(min=0), "labels": labels}
    if separator is not None:
        masked_labels = torch.from_numpy(make_labels(sequences, separator))
        inputs["labels"] = masked_labels.to(device, torch.int64, non_blocking=True)
        inputs["document_lengths"] = get_document_lengths(sequences, separator)
    return inputs


def count_predicted_tokens(sequences: np.ndarray, separator: int | None = None) -> int:
    """Return the number of tokens that contribute to the loss. The arguments are as in `build_model_inputs`."""
    return int((make_labels(sequences, separator)[:, 1:] != PADDING).sum())


class Score(NamedTuple):
    """The summed loss in nats, with the numbers of predicted tokens and of UTF-8 bytes that it covers."""

    nats: float
    tokens: int
    text_bytes: int

    def get_metrics(self) -> dict[str, Any]:
        """Return the loss, perplexity, bits per byte and token count, with None for a non-finite value."""
        loss = self.nats / self.tokens
        metrics = {
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)),
            "bits_per_byte": self.nats / math.log(2) / self.text_bytes if self.text_bytes else math.nan,
        }
        finite = {name: value if math.isfinite(value + loss) else None for name, value in metrics.items()}
        return finite | {"tokens": self.tokens}


@torch.no_grad()
def evaluate_model(
    model: Any, batches: SourceBatches | Iterator[Batch] | None, separator: int | None = None
) -> dict[str, Any]:
    """Return the metrics of all tokens and, if `batches` has sources, the metrics of each under "sources".

    Only rank 0's `batches` are read, and each is split across the ranks. Every rank runs a forward pass for every
    batch, so that ZeRO-3's collectives match. `separator` is as in `build_model_inputs`.
    """
    sources = batches.sources if isinstance(batches, SourceBatches) else {}
    was_training = model.training
    model.eval()
    try:
        if not (names := process_group.run_on_rank_zero(lambda: list(sources))):
            return _score_batches(model, iter(batches or ()), "The evaluation data", separator).get_metrics()
        scores = {name: _score_batches(model, sources.get(name, iter(())), name, separator) for name in names}
    finally:
        model.train(was_training)
    nats, tokens, text_bytes = map(sum, zip(*scores.values(), strict=True))
    by_source = {name: score.get_metrics() for name, score in scores.items()}
    return Score(nats, tokens, text_bytes).get_metrics() | {"sources": by_source}


def _score_batches(model: Any, batches: Iterator[Batch], name: str, separator: int | None) -> Score:
    device = process_group.get_device()
    total = torch.zeros((), dtype=torch.float64, device=device)
    tokens = text_bytes = 0
    while batch := process_group.run_on_rank_zero(lambda: next(batches, None)):
        sequences, byte_count = batch
        check_vocabulary(sequences, model.get_input_embeddings().num_embeddings)
        tokens += count_predicted_tokens(sequences, separator)
        text_bytes += byte_count
        local = sequences[process_group.get_rank() :: process_group.get_world_size()]
        inputs = build_model_inputs(local if len(local) else np.full_like(sequences[:1], PADDING), device, separator)
        total += model(**inputs, num_items_in_batch=1, skip_logits=True).loss
    if not tokens:
        raise UserError(f"{name} contains no token to predict.")
    return Score(sum(process_group.run_and_all_gather(total.item)), tokens, text_bytes)


def format_evaluation_lines(metrics: dict[str, Any]) -> list[str]:
    """Return a line for the total and, if there are several sources, a line for each."""
    sources = metrics.get("sources", {})
    source_lines = [f"  {name}: {format_evaluation(values)}" for name, values in sources.items() if len(sources) > 1]
    return [format_evaluation(metrics), *source_lines]
