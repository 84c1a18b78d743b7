"""The passes of `stream_passes` as one Triton kernel, in several bit-identical forms.

A compiler can fuse the pointwise work, but would still write Z·B to memory and read it back.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ds_lowrank.recompute.planes import QUIET_NAN
from ds_lowrank.recompute.stream_passes import KERNEL_COLUMNS

_QUIET_NAN, _PART_COLUMNS = tl.constexpr(QUIET_NAN), tl.constexpr(KERNEL_COLUMNS)


class KernelForm(NamedTuple):
    """One program computes a tile of `rows` tokens by `columns`, and takes the rank in steps of `depth`."""

    rows: int
    columns: int  # 1, 2 or 4 times KERNEL_COLUMNS
    depth: int
    warps: int
    stages: int
    max_registers: int | None = None  # of each thread, so that several programs share an SM
    prefetch: bool = False  # prefetches the stream's tile into L2 before the matmul
    tma: bool = False  # loads Z and B by the tensor memory accelerator, from compute capability 9 on


# The first of each list is the reference: it runs on every GPU, and the others must be bit-identical to it.
SINGLE_LAYER_FORMS = (
    KernelForm(128, 128, 64, 8, 3, 128),
    KernelForm(128, 128, 64, 8, 3, 128, prefetch=True, tma=True),
    KernelForm(128, 128, 64, 8, 3, 128, tma=True),
    KernelForm(128, 256, 64, 8, 3, prefetch=True, tma=True),
    KernelForm(128, 64, 64, 4, 3),
)
REPLAY_FORMS = (
    KernelForm(128, 128, 64, 8, 3),
    KernelForm(128, 128, 64, 8, 4, tma=True),
)


# Triton interprets type annotations, so the kernels have none except tl.constexpr.
@triton.jit
def _compute_matmul(  # type: ignore[no-untyped-def]
    z, bs, first_token, first_column, row_count, column_count, z_stride,
    RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """One tile of Z·B, rounded to 16 bits as in the other modes. Rows and columns past the counts are undefined."""
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if TMA:
        for start in range(0, RANK, DEPTH):
            total = tl.dot(z.load([first_token, start]), bs.load([first_column, start]).T, total)
        matmul = total.to(z.dtype)
    else:
        inner = tl.arange(0, DEPTH)
        rows = tl.minimum(tl.arange(0, ROWS), row_count - 1)
        columns = tl.minimum(tl.arange(0, COLUMNS), column_count - 1)
        z_pointers = z + first_token.to(tl.int64) * z_stride + (rows[:, None] * z_stride + inner[None, :])
        b_pointers = bs + first_column * RANK + (columns[None, :] * RANK + inner[:, None])
        for start in range(0, RANK, DEPTH):
            if RANK % DEPTH == 0:
                total = tl.dot(tl.load(z_pointers + start), tl.load(b_pointers + start), total)
            else:
                z_tile = tl.load(z_pointers + start, inner[None, :] < RANK - start, 0)
                total = tl.dot(z_tile, tl.load(b_pointers + start, inner[:, None] < RANK - start, 0), total)
        matmul = total.to(z.dtype.element_ty)
    return matmul


@triton.jit
def _prefetch_tile(plane, row_count, column_count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Touches each 128-byte line of the tile once."""
    step: tl.constexpr = 1024 // plane.dtype.element_ty.primitive_bitwidth
    rows = tl.minimum(tl.arange(0, ROWS), row_count - 1)
    columns = tl.minimum(tl.arange(0, COLUMNS // step) * step, column_count - 1)
    pointers = plane + (rows[:, None] * width + columns[None, :])
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def _load_stream(value, remainder, offsets, mask):  # type: ignore[no-untyped-def]
    if remainder is None:
        stream = tl.load(value + offsets, mask, 0)
    else:
        bits = (tl.load(value + offsets, mask, 0).to(tl.int32) << 16) + tl.load(remainder + offsets, mask, 0)
        stream = bits.to(tl.float32, bitcast=True)
    return stream


@triton.jit
def _store_stream(value, remainder, offsets, mask, stream):  # type: ignore[no-untyped-def]
    if remainder is None:
        tl.store(value + offsets, stream, mask)
    else:
        bits = tl.where(stream != stream, _QUIET_NAN, stream.to(tl.int32, bitcast=True))
        tl.store(value + offsets, ((bits + 0x8000) >> 16).to(tl.int16), mask)
        tl.store(remainder + offsets, bits.to(tl.int16), mask)


@triton.jit
def _halve_tile(tile):  # type: ignore[no-untyped-def]
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _split_tile(tile):  # type: ignore[no-untyped-def]
    """Split into parts of KERNEL_COLUMNS, which saves the update's registers and fixes the order of the row sums."""
    if tile.shape[1] == _PART_COLUMNS:
        parts = (tile,)
    elif tile.shape[1] == 2 * _PART_COLUMNS:
        parts = _halve_tile(tile)
    else:
        left, right = _halve_tile(tile)
        parts = _halve_tile(left) + _halve_tile(right)
    return parts


# Otherwise Triton would recompile whenever one of these is 1 or a multiple of 16.
@triton.jit(
    do_not_specialize=["read_count", "token_count", "layer_count", "sums_stride"],
    do_not_specialize_on_alignment=["factors", "sums"],
)
def run_stream_pass(  # type: ignore[no-untyped-def]
    value,  # [tokens, width]: fp32, or the upper plane as int16
    remainder,
    z,  # [layers · tokens, RANK]
    bs,  # [layers · width, RANK]
    factors,  # [layers]
    gradient,  # [tokens, width] for the inverse, else None
    sums,
    read_count,  # of the stream's tokens; 0 to start from zero
    token_count,
    layer_count,
    sums_stride,
    z_stride,
    width,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PREFETCH: tl.constexpr,
    TMA: tl.constexpr,
    REPLAY: tl.constexpr,  # several layers, with the stream held in registers between them
):
    tiles_per_row = tl.cdiv(width, COLUMNS)
    first_token, first_column = (tl.program_id(0) // tiles_per_row) * ROWS, (tl.program_id(0) % tiles_per_row) * COLUMNS
    row_count, column_count, rows = token_count - first_token, width - first_column, tl.arange(0, ROWS)
    is_read = rows[:, None] < read_count - first_token
    tile_offset = first_token.to(tl.int64) * width + first_column
    value += tile_offset
    if remainder is not None:
        remainder += tile_offset
    if gradient is not None:
        gradient += tile_offset
    if PREFETCH:
        _prefetch_tile(value, row_count, column_count, width, ROWS, COLUMNS)
        if remainder is not None:
            _prefetch_tile(remainder, row_count, column_count, width, ROWS, COLUMNS)
        if gradient is not None:
            _prefetch_tile(gradient, row_count, column_count, width, ROWS, COLUMNS)

    if REPLAY:
        all_columns = tl.arange(0, COLUMNS)[None, :]
        tile = _load_stream(
            value, remainder, rows[:, None] * width + all_columns, is_read & (all_columns < column_count)
        )
        for layer in range(layer_count):
            matmul = _compute_matmul(
                z, bs, layer * token_count + first_token, layer * width + first_column,
                row_count, column_count, z_stride, RANK, ROWS, COLUMNS, DEPTH, TMA,
            )  # fmt: skip
            tile = tl.fma(tile, tl.load(factors + layer), matmul.to(tl.float32))
    else:
        tile = _compute_matmul(
            z, bs, first_token, first_column, row_count, column_count, z_stride, RANK, ROWS, COLUMNS, DEPTH, TMA
        )

    parts = _split_tile(tile)
    sums += (first_column // _PART_COLUMNS).to(tl.int64) * sums_stride + first_token
    for index in tl.static_range(COLUMNS // _PART_COLUMNS):
        columns = index * _PART_COLUMNS + tl.arange(0, _PART_COLUMNS)[None, :]
        offsets, mask = rows[:, None] * width + columns, (rows[:, None] < row_count) & (columns < column_count)
        if REPLAY:
            stream = parts[index]
        else:
            stream = _load_stream(value, remainder, offsets, is_read & (columns < column_count))
            if gradient is None:
                stream = tl.fma(stream, tl.load(factors), parts[index].to(tl.float32))
            else:
                stream = (stream - parts[index].to(tl.float32)) * tl.div_rn(1.0, tl.load(factors))
        other = stream if gradient is None else tl.load(gradient + offsets, mask, 0).to(tl.float32)
        _store_stream(value, remainder, offsets, mask, stream)
        row_sums = tl.sum(tl.where(mask, stream * other, 0), 1)
        if index * _PART_COLUMNS < column_count:
            tl.store(sums + index * sums_stride + rows, row_sums, rows < row_count)


def supports_form(form: KernelForm, device: torch.device, rank: int) -> bool:
    """Return whether `form` can run. TMA needs compute capability 9, and rows aligned to 16 bytes."""
    has_tma = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (9, 0)
    return not form.tma or (has_tma and rank % 8 == 0)


def launch_kernel(
    single_layer_form: KernelForm,
    replay_form: KernelForm,
    value: Tensor,
    remainder: Tensor | None,
    z: Tensor,
    bs: Tensor,
    factors: Tensor,
    gradient: Tensor | None,
    sums: Tensor,
    from_zero: bool,
) -> None:
    """`z` is [layers, tokens, rank] and `bs` [layers, width, rank]. `stream_passes` describes the others."""
    layer_count, token_count, rank = z.shape
    width = bs.shape[1]
    form = single_layer_form if layer_count == 1 else replay_form
    z, bs = z.flatten(0, 1), bs.contiguous().flatten(0, 1)
    operands = [z, bs]
    tma = form.tma and z.data_ptr() % 16 == bs.data_ptr() % 16 == 0
    if tma:
        operands[0] = TensorDescriptor.from_tensor(z, [form.rows, form.depth])
        operands[1] = TensorDescriptor.from_tensor(bs, [form.columns, form.depth])
    value = value if remainder is None else value.view(torch.int16)
    program_count = triton.cdiv(token_count, form.rows) * triton.cdiv(width, form.columns)
    with torch.cuda.device_of(value):
        run_stream_pass[(program_count,)](
            *(value, remainder, *operands, factors, gradient, sums),
            *(0 if from_zero else token_count, token_count, layer_count, sums.stride(0), z.stride(0), width),
            *(rank, form.rows, form.columns, form.depth, form.prefetch, tma, layer_count > 1),
            num_warps=form.warps,
            num_stages=form.stages,
            maxnreg=form.max_registers,
            enable_fp_fusion=False,
        )
