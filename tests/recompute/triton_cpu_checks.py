"""Checks of the Triton kernel that need no GPU. Each runs in its own process: Triton reads its mode on import."""

import re
import subprocess
import sys
import tempfile
from functools import partial
from unittest.mock import patch

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from ds_lowrank.recompute import kernel_choice, kernel_forms, triton_kernel
from ds_lowrank.recompute.kernel_forms import PassArguments, StreamShape
from ds_lowrank.recompute.stream_passes import KernelPasses
from tests.support import assert_within, compute_gradients, make_tiny_model, make_token_ids

CPU = torch.device("cpu")
SINGLE_LAYER_FORMS, REPLAY_FORMS = triton_kernel.SINGLE_LAYER_FORMS, triton_kernel.REPLAY_FORMS
SHARED_MEMORY_LIMITS = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}
launch_kernel = triton_kernel.launch_kernel


def check_kernel(launch_stream_kernel, width, rank, has_planes):
    """Run `get_checked_kernel` on a kernel with fixed forms."""
    with patch.object(kernel_forms, "bind_fastest_forms", lambda _shape: launch_stream_kernel):
        return kernel_choice.get_checked_kernel.__wrapped__(CPU, torch.float16, width, rank, has_planes)


def check_in_interpreter():
    """In fp16, because the interpreter has no bf16 matmul. It has no PTX either, and a prefetch changes no value."""
    triton_kernel._prefetch_tile = lambda *_arguments: None
    for index, form in enumerate(SINGLE_LAYER_FORMS):
        replay_form = REPLAY_FORMS[index % len(REPLAY_FORMS)]
        for has_planes, rank in ((False, 72), (True, 72 if form.tma or replay_form.tma else 70)):
            assert check_kernel(partial(launch_kernel, form, replay_form), 150, rank, has_planes), form
    check_gradients()
    check_injected_errors()


def check_gradients():
    model, ids = make_tiny_model((0.02, 0.6), num_hidden_layers=7, rank=8).half(), make_token_ids(3, 25)

    def compute_loss(model):
        return 256 * model(input_ids=ids, labels=ids).loss

    expected, layer_counts = compute_gradients(model, "none", compute_loss)[1], []

    def launch_stream_kernel(*arguments):
        layer_counts.append(len(arguments[2]))
        launch_kernel(SINGLE_LAYER_FORMS[0], REPLAY_FORMS[0], *arguments)

    kernel_choice.should_use_kernel = lambda *_arguments: True
    kernel_choice.select_passes = lambda *_arguments: KernelPasses(launch_stream_kernel)
    assert_within(compute_gradients(model, "lowrank", compute_loss, tile_tokens=50)[1], expected, 5e-3)
    assert max(layer_counts) > 1, "no replay took several layers in one pass"


def check_injected_errors():
    def ignore_factors(value, remainder, z, bs, factors, *others):
        forms = SINGLE_LAYER_FORMS[0], REPLAY_FORMS[0]
        launch_kernel(*forms, value, remainder, z, bs, torch.ones_like(factors), *others)

    assert check_kernel(ignore_factors, 16, 16, False) is None

    def perturb_form(faulty_form, single_layer_form, replay_form, value, remainder, z, *others):
        launch_kernel(single_layer_form, replay_form, value, remainder, z, *others)
        if faulty_form == (single_layer_form if len(z) == 1 else replay_form) and len(z) == layer_count:
            value.view(torch.int32)[0, 0] ^= 1

    shape = StreamShape(CPU, torch.float16, 16, 16, False)
    layer_count = 1
    with patch.object(triton_kernel, "launch_kernel", partial(perturb_form, SINGLE_LAYER_FORMS[-1])):
        actual = kernel_forms.list_equivalent_forms(shape, SINGLE_LAYER_FORMS, ("update", "inverse"))
    assert actual == list(SINGLE_LAYER_FORMS[:-1])
    kernel_forms.require_same_matmuls(shape, SINGLE_LAYER_FORMS[0], REPLAY_FORMS[0])
    layer_count = kernel_forms.REPLAYED_LAYERS
    perturbed = patch.object(triton_kernel, "launch_kernel", partial(perturb_form, REPLAY_FORMS[0]))
    with perturbed, pytest.raises(RuntimeError, match="rounds Z·B differently"):
        kernel_forms.require_same_matmuls(shape, SINGLE_LAYER_FORMS[0], REPLAY_FORMS[0])


def record_source(form, pass_name, has_planes):
    """The source and options that `crnet-1b` would compile for this pass."""
    kernel, recorded = triton_kernel.run_stream_pass, []
    names = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int16: "*i16"}
    unaligned = {p.name for p in kernel.params if p.do_not_specialize or p.do_not_specialize_on_alignment}

    def get_type(value):
        if isinstance(value, TensorDescriptor):
            return f"tensordesc<bf16{list(value.block_shape)}>"
        return names[value.dtype] if torch.is_tensor(value) else "i32"

    def record_launch(*arguments, **options):
        values = dict(zip(kernel.arg_names, arguments, strict=True))
        constants = {name: value for name, value in values.items() if value is None or name.isupper()}
        types = {name: "constexpr" if name in constants else get_type(value) for name, value in values.items()}
        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, name in enumerate(values)
            if name not in {*constants, *unaligned} and not types[name].startswith("tensordesc")
        }
        recorded.extend((ASTSource(kernel, types, constants, aligned), options))

    with patch.object(triton_kernel, "run_stream_pass", {(-(-64 // form.columns),): record_launch}):
        PassArguments(StreamShape(CPU, torch.bfloat16, 64, 448, has_planes), 16).run_pass(form, pass_name)
    return recorded


def compile_form(form, pass_name, has_planes, capability):
    """Return the register count, spilled bytes and shared memory bytes."""
    source, options = record_source(form, pass_name, has_planes)
    binary = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    assert {90: "wgmma", 100: "tcgen05"}.get(capability, "mma.sync") in binary.asm["ptx"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return *map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()), binary.metadata.shared


def compile_for_gpus():
    """Every form for every target. The passes and stream layouts alternate, since a compilation takes a second."""
    variants = [("inverse", True), ("update", False), ("update", True), ("inverse", False)]
    for offset, (capability, shared_limit) in enumerate(SHARED_MEMORY_LIMITS.items()):
        jobs = [(form, *variants[(offset + index) % 4]) for index, form in enumerate(SINGLE_LAYER_FORMS)]
        jobs += [(form, "replay", bool((offset + index) % 2)) for index, form in enumerate(REPLAY_FORMS)]
        for form, pass_name, has_planes in jobs:
            if capability >= 90 or not form.tma:
                registers, spilled, shared = compile_form(form, pass_name, has_planes, capability)
                print(f"sm_{capability} {form} {pass_name}: {registers} registers, {spilled} spilled, {shared} shared")
                assert spilled <= 256 and shared <= shared_limit


if __name__ == "__main__":
    globals()[sys.argv[1]]()
