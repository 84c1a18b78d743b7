"""Measures two low-rank approximations of each projection's output Y [tokens, width] in a transformers model.

CoLA assumes that Y has low rank. CR-Net assumes that Y − β·Y_previous, with the previous layer's output at the same
site, has even lower rank. Errors are relative to Y, in the Frobenius norm.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ds_lowrank.data import PADDING, check_vocabulary
from ds_lowrank.errors import UserError
from ds_lowrank.model.projections import Projection

_LAYER_MODULE_NAME = re.compile(r"\D*\.(\d+)\.(\D+)")  # a second number would be an expert, which sees only some tokens
_GPT2_SITES = {"attn.c_attn": ("q", "k", "v"), "attn.c_proj": ("o",), "mlp.c_fc": ("up",), "mlp.c_proj": ("down",)}
_ENERGY_FRACTION = 0.95  # of the squared norm, within the effective rank
_MAX_ITERATIONS, _BETA_TOLERANCE = 12, 2e-3


def _find_sites(model: nn.Module) -> Iterator[tuple[int, tuple[str, ...], nn.Module]]:
    """Yield the layer index, the site names and the module of each projection. A fused projection has several sites."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D | Projection) and (match := _LAYER_MODULE_NAME.fullmatch(name)):
            path = match[2]
            site = path.rpartition(".")[2].removesuffix("_proj") if path.endswith("_proj") else path
            yield int(match[1]), _GPT2_SITES.get(path, (site,)), module


@torch.no_grad()
def analyze_activations(
    model: Any, sequences: np.ndarray, rank: int, on_layer: Callable[[int], None]
) -> list[dict[str, Any]]:
    """Return the metrics of each layer and site for the token ids `sequences` [batch_size, seq_len].

    `on_layer` receives each layer's number, from 1. Only the previous layer's outputs stay in memory.
    """
    ids = torch.from_numpy(sequences).to(model.device)
    token_mask = (ids != PADDING).flatten()
    check_vocabulary(sequences, model.get_input_embeddings().num_embeddings)
    if token_mask.sum() < 2 * rank:
        raise UserError(f"{int(token_mask.sum())} tokens are too few for --rank {rank}. Use at least {2 * rank}.")
    records: list[dict[str, Any]] = []
    previous: dict[str, Tensor] = {}

    def measure_sites(layer: int, names: tuple[str, ...], _module: nn.Module, _inputs: Any, outputs: Tensor) -> None:
        if not records or records[-1]["layer"] != layer + 1:
            on_layer(layer + 1)
        for site, output in zip(names, outputs.flatten(0, -2)[token_mask].chunk(len(names), -1), strict=True):
            if not output.isfinite().all():
                raise UserError(f"The model's output at layer {layer + 1}, site {site}, is not finite.")
            metrics = measure_approximations(output, previous.get(site), rank)
            records.append({"layer": layer + 1, "site": site, "width": output.shape[1], **metrics})
            previous[site] = output

    sites = _find_sites(model)
    hooks = [module.register_forward_hook(partial(measure_sites, layer, names)) for layer, names, module in sites]
    if not hooks:
        raise UserError(f"{type(model).__name__} has no linear projections in numbered layers.")
    try:
        model.base_model(input_ids=ids.clamp(min=0), use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    return records


def measure_approximations(output: Tensor, previous: Tensor | None, rank: int) -> dict[str, float | None]:
    """Return the effective rank of `output` [tokens, width] and the errors of its rank-`rank` approximations.

    "error" approximates `output`, "difference_error" approximates `output − previous`, and "cross_layer_error"
    approximates `output − beta · previous`. The last two and "beta" are None unless `previous` has the same shape.
    """
    is_wide = output.shape[0] < output.shape[1]  # the smaller Gram matrix has the same spectrum

    def compute_gram(left: Tensor, right: Tensor) -> Tensor:
        return left.double() @ right.double().T if is_wide else left.double().T @ right.double()

    gram = compute_gram(output, output)
    eigenvalues, eigenvectors = torch.linalg.eigh(gram)
    total = eigenvalues.sum().clamp(min=torch.finfo(torch.float64).tiny)

    def compute_error(eigenvalues: Tensor) -> float:
        return (eigenvalues[:-rank].sum() / total).clamp(min=0).sqrt().item()

    metrics: dict[str, float | None] = dict.fromkeys(("cross_layer_error", "beta", "difference_error"))
    metrics["effective_rank"] = int((eigenvalues.cumsum(0) > (1 - _ENERGY_FRACTION) * total).sum())
    metrics["error"] = compute_error(eigenvalues)
    if previous is None or previous.shape != output.shape:
        return metrics
    cross, previous_gram = compute_gram(output, previous), compute_gram(previous, previous)

    def evaluate_beta(beta: float) -> tuple[float, float, Tensor]:
        eigenvalues, eigenvectors = torch.linalg.eigh(gram - beta * (cross + cross.T) + beta**2 * previous_gram)
        return compute_error(eigenvalues), beta, eigenvectors

    def compute_step(beta: float, eigenvectors: Tensor) -> float:
        """Return the step from `beta` to the least-squares β in the complement of the top `rank` eigenvectors."""
        basis = eigenvectors[:, -rank:]
        covariance, variance = (matrix.trace() - (basis * (matrix @ basis)).sum() for matrix in (cross, previous_gram))
        return (covariance / variance).item() - beta if variance > 1e-12 * previous_gram.trace() else 0.0

    # Line search over (error, beta, eigenvectors), from the better of β = 0 and β = 1.
    starts = [(compute_error(eigenvalues), 0.0, eigenvectors), evaluate_beta(1.0)]
    best, step_scale = min(starts, key=lambda start: start[0]), 1.0
    for _ in range(_MAX_ITERATIONS):
        step = compute_step(*best[1:])
        if abs(step_scale * step) < _BETA_TOLERANCE:
            break
        candidate = evaluate_beta(best[1] + step_scale * step)
        if candidate[0] < best[0]:
            # The secant through both slopes estimates the optimal step scale.
            best, step_scale = candidate, min(step_scale / max(1 - compute_step(*candidate[1:]) / step, 0.1), 100)
        else:
            step_scale /= 4
    return metrics | {"cross_layer_error": best[0], "beta": best[1], "difference_error": starts[1][0]}
