"""Fits a CR-Net's factors to a full-rank model, a layer at a time. See docs/starting.md.

Each projection gets its inputs from the converted layers below, and is fitted to the source projection's outputs on
the source's own inputs. It thus also compensates for part of the accumulated error. β starts at 0.
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ds_lowrank.checkpoint.format import WeightReader
from ds_lowrank.errors import RunError
from ds_lowrank.model import SITES, LowRankConfig, LowRankModel
from ds_lowrank.model.context import Context
from ds_lowrank.model.positions import Positions

# Strength of the ridge toward the source's weight, in tokens per input feature. Much smaller values overfit.
PRIOR_TOKENS = 0.5


def fit_factors(inputs: Tensor, targets: Tensor, weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return A [rank, in] and B [out, rank] that minimize ‖targets − inputs·(BA)ᵀ‖² + ridge·‖weight − BA‖².

    This is reduced-rank regression of `targets` [tokens, out] on `inputs` [tokens, in]. The ridge term preserves
    `weight` [out, in] in the directions that the sample lacks.
    """
    gram = (inputs.T @ inputs).double()
    ridge = PRIOR_TOKENS * gram.trace().clamp(min=1e-30) / len(inputs)
    gram.diagonal().add_(ridge)
    root = torch.linalg.cholesky(gram)
    # The unconstrained solution for whitened inputs. In those coordinates its truncated SVD is optimal at each rank.
    whitened = torch.linalg.solve_triangular(root, (inputs.T @ targets).double() + ridge * weight.T, upper=False)
    left, singular_values, right = (
        factor.double() for factor in torch.linalg.svd(whitened.float(), full_matrices=False)
    )
    a = torch.linalg.solve_triangular(root.T, left[:, :rank] * singular_values[:rank], upper=True).T
    b = right[:rank].T
    # Equal norms let one learning rate suit both factors. Ranks beyond the matrix's own are padded with zeros.
    balance = a.norm(dim=1).clamp(min=1e-12).sqrt()
    missing = rank - len(balance)
    a = nn.functional.pad(a / balance[:, None], (0, 0, 0, missing))
    b = nn.functional.pad(b * balance, (0, missing))
    return a.float(), b.float()


@torch.no_grad()
def fit_layers(source: WeightReader, config: LowRankConfig, ids: Tensor) -> Iterator[dict[str, Tensor]]:
    """Yield each layer's parameters by name, fitted to `source` on `ids` [sequences, seq_len].

    Only one layer of each model is on `ids.device` at a time.
    """
    with torch.device("meta"):
        teacher, student = LowRankModel(config.to_full_rank()), LowRankModel(copy.deepcopy(config))
    embedding = _load_module(teacher.embed_tokens, source, "model.embed_tokens", ids.device)
    teacher_hidden = student_hidden = embedding(ids)
    embedding.to("meta")
    positions = Positions.from_batch(student.config, teacher_hidden, None, None, None, teacher_hidden.dtype)
    context = Context(positions, teacher_hidden.dtype, teacher_hidden.dtype, teacher_hidden.dtype)
    for index, (full, factored) in enumerate(zip(teacher.layers, student.layers, strict=True)):
        prefix = f"model.layers.{index}"
        _load_module(full, source, prefix, ids.device)
        factored.to_empty(device=ids.device).load_state_dict(full.state_dict(), strict=False)
        teacher_hidden, student_hidden = _fit_layer(full, factored, teacher_hidden, student_hidden, context)
        if not student_hidden.isfinite().all():
            raise RunError(f"The source's layer {index} produces non-finite values, so it cannot be converted.")
        yield {f"{prefix}.{name}": tensor.cpu().contiguous() for name, tensor in factored.state_dict().items()}
        full.to("meta")
        factored.to("meta")


def _load_module(module: Any, source: WeightReader, prefix: str, device: torch.device) -> Any:
    for name, parameter in module.to_empty(device=device).named_parameters(prefix):
        source.read_into(parameter.data, name)
    return module


def _fit_layer(
    full: Any, factored: Any, teacher_hidden: Tensor, student_hidden: Tensor, context: Context
) -> tuple[Tensor, Tensor]:
    """Fit the layer `factored` to `full` with a hook on each projection, and return both layers' outputs.

    `teacher_hidden` and `student_hidden` [sequences, seq_len, hidden] are the inputs of `full` and `factored`.
    """
    outputs: dict[nn.Module, Tensor] = {}  # of the source's projections
    residuals: dict[nn.Module, Tensor] = {}  # each sublayer's input in either model, keyed by its norm

    def fit_projection(original: Any, norms: tuple[Any, Any] | None, projection: Any, arguments: Any) -> None:
        inputs, target = arguments[0], outputs.pop(original)
        scale = target
        if norms:  # this output is added to the residual, so its target is the source's sum
            scale = target + residuals.pop(norms[0])
            target = scale - residuals.pop(norms[1])
        # Minimize the relative error per token, or the few tokens with massive activations would dominate the fit.
        token_norms = scale.norm(dim=-1, keepdim=True).clamp(min=1e-12)
        inputs, target = ((values / token_norms).flatten(0, 1).nan_to_num_(0, 0, 0) for values in (inputs, target))
        projection.a.data, projection.b.data = fit_factors(inputs, target, original.weight, projection.rank)
        if projection.beta is not None:
            projection.beta.zero_()

    hooks = []
    for source, student in zip(full.get_sublayers(), factored.get_sublayers(), strict=True):
        norms = (source.input_norm, student.input_norm) if source.input_norm else None
        for norm in norms or ():
            hooks.append(norm.register_forward_pre_hook(lambda norm, inputs: residuals.update({norm: inputs[0]})))
        for original, projection in zip(source.block.get_projections(), student.block.get_projections(), strict=True):
            if projection.rank is not None:
                residual_norms = norms if projection is student.block.get_projections()[-1] else None
                hooks.append(original.register_forward_hook(lambda site, _, output: outputs.update({site: output})))
                hooks.append(projection.register_forward_pre_hook(partial(fit_projection, original, residual_norms)))
    teacher_hidden = full.compute_outputs(context, teacher_hidden)[0]
    student_hidden = factored.compute_outputs(context, student_hidden, *[student_hidden.new_zeros(())] * len(SITES))[0]
    for hook in hooks:
        hook.remove()
    return teacher_hidden, student_hidden
