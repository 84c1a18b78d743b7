"""The forward and backward of one sublayer in mode `lowrank`, one tile of tokens at a time.

Its *readers* are the projections that read the residual (q, k and v, or gate and up), and its *writer* is o or down.
`site_index` counts the sublayer's projections, with the writer last. *Mixed* is the output of attention or SwiGLU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ds_lowrank.model.attention import Attention
from ds_lowrank.model.formulas import apply_rms_norm, apply_swiglu, get_accum_dtype
from ds_lowrank.model.loss import accumulate_matmul
from ds_lowrank.model.norms import RMSNorm
from ds_lowrank.recompute import fused_ops
from ds_lowrank.recompute.guard import SUBLAYER_SITES, ReplaySchedule
from ds_lowrank.recompute.planes import Planes
from ds_lowrank.recompute.replay import replay_residual, replay_stream
from ds_lowrank.recompute.stream_passes import LowRankUpdate, compute_beta_terms, get_factor_a, get_factor_b
from ds_lowrank.recompute.tape import SavedActivations, Tape


def _get_weight(norm: RMSNorm | None) -> Tensor | None:
    return None if norm is None else norm.weight.detach()


class _SublayerPass:
    """State shared by forward and backward: the matrices of sublayer `index` in the compute precision."""

    def __init__(self, tape: Tape, index: int, saved: SavedActivations) -> None:
        self.tape, self.index, self.saved = tape, index, saved
        self.fuse, self.dtype = tape.context.fuse, tape.context.dtype
        self.block, self.input_norm, self.output_norm = saved.sublayer
        self.eps = saved.sublayer.eps
        self.projections = self.block.get_projections()
        self.writer = len(self.projections) - 1
        self.streams, self.tiles = tape.get_streams(index), tape.tiles[index % 2]
        self.bs = [self._cast_matrix(get_factor_b(projection)) for projection in self.projections]
        *reader_as, writer_a = (self._cast_matrix(get_factor_a(projection)) for projection in self.projections)
        # The readers' A matrices are concatenated, so that one matmul computes all their Z.
        self.joint_a = torch.cat(reader_as) if self.projections[0].rank else None  # type: ignore[arg-type]
        self.writer_a: Tensor = writer_a  # type: ignore[assignment]

    def _cast_matrix(self, matrix: Tensor | None) -> Tensor | None:
        return None if matrix is None else matrix.detach().to(self.dtype)

    def make_reader_updates(self, joint_z: Tensor) -> list[LowRankUpdate]:
        """Applies one SiLU to the full buffer, since a GPU is several times slower on column slices."""
        activated = self.projections[0].apply_activation(joint_z)
        return [self.saved.make_update(site_index, activated, self.bs[site_index]) for site_index in range(self.writer)]

    def make_writer_update(self, z: Tensor) -> LowRankUpdate:
        return self.saved.make_update(self.writer, self.projections[-1].apply_activation(z), self.bs[-1])

    def get_output(self, site_index: int, update: LowRankUpdate, token_slice: slice) -> Tensor:
        """Return a projection's output Y: a view of CR-Net's stream, or CoLA's Z·B."""
        return self.streams[site_index].planes.value[token_slice] if self.streams else update.compute_matmul()

    def prepare_heads(self, attention: Attention, outputs: Sequence[Tensor], token_slice: slice) -> list[Tensor]:
        """Return q, k and v after the QK norm and RoPE, in the attention dtype."""
        dtype, angles = attention.get_attention_dtype(self.dtype), self.tape.get_angles(attention.sliding, token_slice)
        q = self.fuse(fused_ops.prepare_heads, outputs[0], _get_weight(attention.q_norm), self.eps, *angles, dtype)
        k = self.fuse(fused_ops.prepare_heads, outputs[1], _get_weight(attention.k_norm), self.eps, *angles, dtype)
        return [q, k, outputs[2].to(dtype)]

    def list_streams(self, residual: Tensor) -> list[Planes]:
        return [Planes(residual), *(stream.planes for stream in self.streams)]


class SublayerForward(_SublayerPass):
    def run(self, residual: Tensor) -> Tensor:
        """Return the output residual for `residual` [tokens, hidden], and save Z on the tape."""
        tape, index = self.tape, self.index
        widths = residual.shape[1] if self.joint_a is None else len(self.joint_a), len(self.writer_a)
        z_buffers = [residual.new_empty(len(residual), width, dtype=self.dtype) for width in widths]
        new_residual = torch.empty_like(residual)
        self.sums = tape.allocate_sums(self.streams) if self.streams else None
        for token_slice in self.tiles:
            self._run_tile(token_slice, *(tensor[token_slice] for tensor in (residual, new_residual, *z_buffers)))
        if self.sums is not None:
            tape.norms.record_outputs(index, self.sums)
        tape.checker.save_samples(index, self.list_streams(new_residual))
        if index // 2 in tape.checkpoints:
            for stream in self.streams:
                stream.save_checkpoint(index // 2)
        tape.saved.append(self.saved._replace(z_buffers=tape.store.save_activations(z_buffers)))
        return new_residual

    def _run_tile(self, token_slice: slice, residual: Tensor, new_residual: Tensor, joint_z: Tensor, z: Tensor) -> None:
        """Write `new_residual`, the readers' `joint_z` and the writer's `z` for one tile of `residual`."""
        if self.input_norm is None:
            inputs = residual.to(self.dtype)
        else:
            inputs = self.fuse(apply_rms_norm, residual, _get_weight(self.input_norm), self.eps, self.dtype)
        if self.joint_a is None:
            joint_z.copy_(inputs)
        else:
            torch.mm(inputs, self.joint_a.T, out=joint_z)
        del inputs
        outputs = [self._apply_update(*reader, token_slice) for reader in enumerate(self.make_reader_updates(joint_z))]
        mixed = self._mix_outputs(outputs, token_slice)
        torch.mm(mixed, self.writer_a.T, out=z)
        del outputs, mixed
        norms = self.tape.norms
        squares = norms.added[self.index, token_slice, None], norms.residuals[self.index + 1, token_slice, None]
        output = self._apply_update(self.writer, self.make_writer_update(z), token_slice)
        weight = _get_weight(self.output_norm)
        self.fuse(fused_ops.add_output, residual, output, weight, self.eps, new_residual, *squares)

    def _apply_update(self, site_index: int, update: LowRankUpdate, token_slice: slice) -> Tensor:
        if self.sums is not None:
            planes = self.streams[site_index].planes.slice_tokens(token_slice)
            passes = self.tape.select_passes(self.projections[site_index], update)
            passes.update_stream(planes, [update], self.sums[site_index, :, token_slice], from_zero=self.index < 2)
        return self.get_output(site_index, update, token_slice)

    def _mix_outputs(self, outputs: list[Tensor], token_slice: slice) -> Tensor:
        if isinstance(self.block, Attention):
            q, k, v = self.prepare_heads(self.block, outputs, token_slice)
            outputs.clear()
            return self.block.compute_attention(q, k, v, self.tape.slice_context(token_slice))
        return self.fuse(apply_swiglu, *outputs, self.block.outer_silu, self.dtype)


class SublayerBackward(_SublayerPass):
    def __init__(self, tape: Tape, index: int, schedule: ReplaySchedule, next_factors: Sequence[Tensor | None]) -> None:
        super().__init__(tape, index, tape.saved[index])
        self.next_factors, self.refreshes_residual = next_factors, index in schedule.refreshed_sublayers
        # For each projection, the first layer of the replay that replaces its inverse, or None.
        self.replay_starts = [schedule.replay_starts.get((site, index // 2 - 1)) for site in SUBLAYER_SITES[index % 2]]
        self.gradients: dict[Tensor, Tensor] = {}  # by parameter, summed over tiles
        self.input_weight = self.applied_input_weight = _get_weight(self.input_norm)
        # On a GPU the input norm's weight gradient is derived from A's, which saves a pass over the tokens.
        self.derives_norm_gradient = tape.uses_kernel and self.joint_a is not None and self.input_norm is not None
        if self.derives_norm_gradient and self.input_weight is not None:
            self.applied_input_weight = torch.ones_like(self.input_weight)

    def run(self, grad_out: Tensor) -> tuple[Tensor, dict[Tensor, Tensor]]:
        """Pop the sublayer from the tape. Return the gradients of its input residual and of its parameters."""
        tape, index = self.tape, self.index
        tape.checker.check_samples(index, self.list_streams(tape.residual))
        if self.refreshes_residual:
            replay_residual(tape, index)
        self.z_buffers = tape.store.take_activations(self.saved.z_buffers)
        if index:
            tape.store.prefetch_activations(tape.saved[index - 1].z_buffers)
        self.sums = tape.allocate_sums(self.streams) if self.projections[0].beta is not None else None
        self.subtract = grad_out.new_full((1,), not self.refreshes_residual, dtype=torch.bool)
        # An MLP's `grad_out` belongs to autograd, and a hook may still hold it. Attention's can be overwritten.
        grad_in = torch.empty_like(grad_out) if index % 2 else None
        for token_slice in self.tiles:
            self._run_tile(token_slice, grad_out[token_slice], None if grad_in is None else grad_in[token_slice])
        del self.z_buffers
        if self.sums is not None:
            self._finish_streams(self.sums)
        tape.release_sublayer(index)
        return grad_out if grad_in is None else grad_in, self._split_gradients()

    def _run_tile(self, token_slice: slice, grad_out: Tensor, grad_in: Tensor | None) -> None:
        fuse, writer, residual = self.fuse, self.writer, self.tape.residual[token_slice]
        joint_z, z = (buffer[token_slice] for buffer in self.z_buffers)
        updates = [*self.make_reader_updates(joint_z), self.make_writer_update(z)]

        # Restore the input residual, and compute the gradient of the writer's output.
        weights = _get_weight(self.output_norm), self.applied_input_weight
        inputs, grad_output, grad_weight = fuse(
            fused_ops.subtract_output,
            *(residual, self.subtract, self.get_output(writer, updates[writer], token_slice), *weights, self.eps),
            *(grad_out, *self._get_stream_state(writer, token_slice), self.dtype),
        )
        self._accumulate_norm_gradient(self.output_norm, grad_weight)

        # Backpropagate through the writer's B and A.
        grad_z = self._apply_b_vjp(writer, updates[writer], grad_output, token_slice)
        self._apply_silu_vjp(grad_z, z)
        del grad_output
        if isinstance(self.block, Attention):
            grad_readers = self._compute_attention_vjp(self.block, updates, grad_z, token_slice)
        else:
            outputs = [self.get_output(site_index, updates[site_index], token_slice) for site_index in range(writer)]
            mixed = grad_z @ self.writer_a  # holds its gradient until compute_swiglu_vjp overwrites it
            states = *self._get_stream_state(0, token_slice), *self._get_stream_state(1, token_slice)
            grad_readers = list(fuse(fused_ops.compute_swiglu_vjp, *outputs, self.block.outer_silu, mixed, *states))
            del outputs
            self._accumulate_matrix_gradient(get_factor_a(self.projections[writer]), grad_z, mixed)
            del mixed
        del grad_z

        # Backpropagate through the readers' B and A, and the input norm.
        if self.joint_a is None:
            grad_inputs = self._apply_b_vjp(0, updates[0], grad_readers.pop(0), token_slice)
            for site_index in range(1, writer):
                grad_inputs += self._apply_b_vjp(site_index, updates[site_index], grad_readers.pop(0), token_slice)
        else:
            grad_joint_z = torch.empty_like(joint_z)
            for site_index in range(writer):
                columns = self.saved.slice_z(site_index, grad_joint_z)
                self._apply_b_vjp(site_index, updates[site_index], grad_readers.pop(0), token_slice, out=columns)
            self._apply_silu_vjp(grad_joint_z, joint_z)
            self._accumulate_matrix_gradient(self.joint_a, grad_joint_z, inputs)
            grad_inputs = grad_joint_z @ self.joint_a
        del inputs
        grad_weight = fuse(
            fused_ops.compute_input_vjp,
            *(residual, self.input_weight, self.eps, grad_inputs, grad_out, grad_in, not self.derives_norm_gradient),
        )
        self._accumulate_norm_gradient(self.input_norm, grad_weight)

    def _compute_attention_vjp(
        self, attention: Attention, updates: list[LowRankUpdate], grad_z: Tensor, token_slice: slice
    ) -> list[Tensor | None]:
        """Recompute attention, and return the gradients of q, k and v as `accumulate_stream_gradient` does."""
        outputs = [self.get_output(site_index, updates[site_index], token_slice) for site_index in range(self.writer)]
        heads = [values.detach().requires_grad_() for values in self.prepare_heads(attention, outputs, token_slice)]
        with torch.enable_grad():
            mixed = attention.compute_attention(heads[0], heads[1], heads[2], self.tape.slice_context(token_slice))
        self._accumulate_matrix_gradient(get_factor_a(attention.o_proj), grad_z, mixed.detach())
        grad_heads = list(torch.autograd.grad(mixed, heads, grad_z @ self.writer_a))
        del heads, mixed

        grad_readers, angles = [], self.tape.get_angles(attention.sliding, token_slice)
        for site_index, norm in enumerate((attention.q_norm, attention.k_norm)):
            grad_output, grad_weight = self.fuse(
                fused_ops.compute_heads_vjp,
                *(outputs.pop(0), _get_weight(norm), self.eps, *angles, grad_heads.pop(0)),
                *(*self._get_stream_state(site_index, token_slice), self.dtype),
            )
            self._accumulate_norm_gradient(norm, grad_weight)
            grad_readers.append(grad_output)
        if not self.streams:
            return [*grad_readers, grad_heads.pop().to(self.dtype)]
        state = self._get_stream_state(2, token_slice)
        return [*grad_readers, self.fuse(fused_ops.accumulate_stream_gradient, grad_heads.pop(), *state, self.dtype)]

    def _get_stream_state(self, site_index: int, token_slice: slice) -> tuple[Tensor | None, Tensor | None]:
        """Return the arguments `grad_stream` and `next_factor` of the functions in `fused_ops`."""
        if not self.streams:
            return None, None
        return self.streams[site_index].gradient[token_slice], self.next_factors[site_index]

    def _apply_b_vjp(
        self,
        site_index: int,
        update: LowRankUpdate,
        grad_output: Tensor | None,
        token_slice: slice,
        out: Tensor | None = None,
    ) -> Tensor:
        """Return the gradient of `update.z`, and invert the stream. A `grad_output` of None means the stream's G."""
        projection = self.projections[site_index]
        gradient = self.streams[site_index].gradient[token_slice] if grad_output is None else grad_output
        if self.sums is not None and self.replay_starts[site_index] is None:
            planes = self.streams[site_index].planes.slice_tokens(token_slice)
            passes = self.tape.select_passes(projection, update)
            passes.invert_stream(planes, update, gradient, self.sums[site_index, :, token_slice])
        if update.b is None:
            return gradient
        self._accumulate_matrix_gradient(get_factor_b(projection), gradient, update.z)
        return torch.mm(gradient, update.b, out=out)

    def _apply_silu_vjp(self, grad_z: Tensor, z: Tensor) -> None:
        if self.projections[0].nonlinear:
            torch.ops.aten.silu_backward(grad_z, z, grad_input=grad_z)

    def _finish_streams(self, sums: Tensor) -> None:
        """Replay the streams that were not inverted, and reduce `sums` to the gradients of β."""
        for site_index, (stream, first_layer) in enumerate(zip(self.streams, self.replay_starts, strict=True)):
            if first_layer is not None:
                replay_stream(self.tape, self.projections[site_index].site, first_layer, self.index // 2 - 1)
                for token_slice in self.tiles:
                    planes, gradient = stream.planes.slice_tokens(token_slice), stream.gradient[token_slice]
                    sums[site_index, 0, token_slice] = self.fuse(compute_beta_terms, *planes, gradient)
        betas = [projection.beta for projection in self.projections]
        self.gradients |= zip(betas, sums.sum((1, 2)).to(betas[0].dtype).split(1), strict=True)  # type: ignore[arg-type,union-attr]

    def _accumulate_norm_gradient(self, norm: RMSNorm | None, gradient: Tensor | None) -> None:
        if norm is not None and gradient is not None:
            total = self.gradients.get(norm.weight)
            if total is not None:
                gradient = total.to(get_accum_dtype(total.dtype)).add_(gradient)
            self.gradients[norm.weight] = gradient

    def _accumulate_matrix_gradient(self, matrix: Tensor | None, grad_outputs: Tensor, inputs: Tensor) -> None:
        if matrix is not None and (matrix.requires_grad or matrix is self.joint_a):
            total = self.gradients.get(matrix)
            self.gradients[matrix] = accumulate_matmul(total, grad_outputs.T, inputs, len(self.tiles))

    def _split_gradients(self) -> dict[Tensor, Tensor]:
        totals = self.gradients
        if self.joint_a is not None:
            readers = [projection.a for projection in self.projections[:-1]]
            grad_joint_a = totals.pop(self.joint_a)
            if self.derives_norm_gradient:
                operands = grad_joint_a, self.joint_a, self.input_weight
                grad_joint_a, grad_weight = self.fuse(fused_ops.split_unweighted_gradient, *operands)
                self._accumulate_norm_gradient(self.input_norm, grad_weight)
            # Copies, because ZeRO frees gradients one by one and a view would keep the full buffer alive.
            parts = torch.ops.aten.split_with_sizes_copy(grad_joint_a, [len(a) for a in readers])
            totals |= zip(readers, parts, strict=True)
        return {parameter: total.to(parameter.dtype) for parameter, total in totals.items() if parameter.requires_grad}
