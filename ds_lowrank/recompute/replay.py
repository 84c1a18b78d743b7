"""Recomputes a stream or the residual forward from the saved Z, where the inverse would lose too many bits."""

from collections.abc import Sequence
from itertools import batched, groupby

from torch import Tensor

from ds_lowrank.model.formulas import apply_rms_norm
from ds_lowrank.model.projections import Projection
from ds_lowrank.recompute.guard import SUBLAYER_SITES
from ds_lowrank.recompute.stream_passes import WRITER_SITES, LowRankUpdate, get_factor_b
from ds_lowrank.recompute.tape import SavedActivations, Tape

_LAYERS_PER_FETCH = 8  # per all-gather of B matrices; it must be the same on every rank


def _fetch_parameters(tape: Tape, parameters: Sequence[Tensor | None]) -> list[Tensor | None]:
    gathered = iter(tape.shards.gather_parameters([parameter for parameter in parameters if parameter is not None]))
    return [None if parameter is None else next(gathered).detach() for parameter in parameters]


def _load_update(
    tape: Tape, saved: SavedActivations, site_index: int, token_slice: slice, b: Tensor | None
) -> LowRankUpdate:
    buffer = saved.z_buffers[saved.get_buffer_index(site_index)]
    z = saved.get_projection(site_index).apply_activation(tape.store.load_tile(buffer[token_slice]))
    return saved.make_update(site_index, z, None if b is None else b.to(z.dtype))


def _get_layers_per_pass(tape: Tape, projection: Projection) -> int:
    """A pass stacks its B matrices. They must be smaller than a tile's outputs, or peak memory would depend on β."""
    return max(1, tape.tiles[1][0].stop // (2 * (projection.rank or projection.in_features)))


def replay_stream(tape: Tape, site: str, first_layer: int, last_layer: int) -> None:
    """Set the stream of `site` to Y at `last_layer`, from the checkpoint before `first_layer` or else from zero."""
    half = 1 if site in SUBLAYER_SITES[1] else 0
    site_index, stream = SUBLAYER_SITES[half].index(site), tape.streams[site]
    from_zero = not stream.restore_checkpoint(first_layer - 1)
    (sums,) = tape.allocate_sums([stream])
    layers = tape.saved[2 * first_layer + half : 2 * last_layer + half + 1 : 2]
    for _, same_rank in groupby(layers, lambda saved: saved.get_projection(site_index).rank):
        for group in batched(same_rank, _LAYERS_PER_FETCH):
            projections = [saved.get_projection(site_index) for saved in group]
            bs = _fetch_parameters(tape, [get_factor_b(projection) for projection in projections])
            for batch in batched(zip(group, bs, strict=True), _get_layers_per_pass(tape, projections[0])):
                for token_slice in tape.tiles[half]:
                    updates = [_load_update(tape, saved, site_index, token_slice, b) for saved, b in batch]
                    planes = stream.planes.slice_tokens(token_slice)
                    passes = tape.select_passes(projections[0], updates[0])
                    passes.update_stream(planes, updates, sums[:, token_slice], from_zero)
                    del updates
                from_zero = False


def _add_to_residual(residual: Tensor, output: Tensor, weight: Tensor | None, eps: float) -> None:
    residual.add_(apply_rms_norm(output, weight, eps, residual.dtype))


def replay_residual(tape: Tape, index: int, *, inclusive: bool = False) -> None:
    """Set `tape.residual` to the input of sublayer `index`, or with `inclusive` to its output.

    The streams of o and down are replayed with it, and so become exact too.
    """
    start = max(sublayer for sublayer in tape.saved_residuals if sublayer <= index)
    tape.residual.copy_(tape.saved_residuals[start])
    if start == index and not inclusive:
        return
    streams = [tape.streams[site] for site in WRITER_SITES] if tape.streams else []
    for stream in streams[: index - start + 1]:
        stream.restore_checkpoint(start // 2 - 1)
    sums = tape.allocate_sums(streams)[0] if streams else None
    current = start
    for group in batched(tape.saved[start : index + 1], _LAYERS_PER_FETCH):
        projections = [saved.get_projection(-1) for saved in group]
        norms = [saved.sublayer.output_norm for saved in group]
        weights = [None if norm is None else norm.weight for norm in norms]
        fetched = _fetch_parameters(tape, [*map(get_factor_b, projections), *weights])
        for saved, projection, b, weight in zip(group, projections, fetched, fetched[len(group) :], strict=False):
            for token_slice in tape.tiles[current % 2]:
                update = _load_update(tape, saved, len(saved.factors) - 1, token_slice, b)
                if sums is None:
                    output = update.compute_matmul()
                else:
                    planes = streams[current % 2].planes.slice_tokens(token_slice)
                    passes = tape.select_passes(projection, update)
                    passes.update_stream(planes, [update], sums[:, token_slice], from_zero=current < 2)
                    output = planes.value
                if current < index or inclusive:
                    tape.context.fuse(_add_to_residual, tape.residual[token_slice], output, weight, saved.sublayer.eps)
                del update, output
            current += 1


def rewind_tape(tape: Tape, layer: int) -> None:
    """Make `layer` the last one on the tape, for a backward that starts at its hidden state."""
    del tape.saved[2 * layer + 2 :]
    replay_residual(tape, 2 * layer + 1, inclusive=True)
    for site in tape.streams:
        if site not in WRITER_SITES:
            replay_stream(tape, site, 0, layer)
