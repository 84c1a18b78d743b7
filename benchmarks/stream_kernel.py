"""Times each form of CR-Net's stream kernel against the GPU's copy bandwidth: python -m benchmarks.stream_kernel"""

import argparse
import json

import torch
from triton.testing import do_bench

from ds_lowrank.recompute import kernel_forms, triton_kernel
from ds_lowrank.recompute.kernel_forms import PassArguments, StreamShape

# Width, rank and whether the stream is held as two planes: gate and up, q, k and v, and o and down of crnet-1b.
SHAPES = [(5472, 448, True), (2048, 448, True), (2048, 448, False)]
TOKEN_COUNT = 8192  # crnet-1b's tile
PASSES = {("update", "inverse"): triton_kernel.SINGLE_LAYER_FORMS, ("replay",): triton_kernel.REPLAY_FORMS}


def measure_copy_bandwidth() -> float:
    """Bytes per second, read plus written."""
    source = torch.rand(1 << 28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / do_bench(lambda: target.copy_(source), return_mode="median") * 1e3


def count_bytes(shape: StreamShape, pass_name: str) -> int:
    """What one single-layer pass must move: the stream both ways, Z, B and, for the inverse, G."""
    stream_bytes = TOKEN_COUNT * shape.width * (10 if pass_name == "inverse" else 8)
    return stream_bytes + 2 * shape.rank * (TOKEN_COUNT + shape.width)


def time_forms(shape: StreamShape, bandwidth: float) -> list[dict]:
    arguments, selected, results = PassArguments(shape, TOKEN_COUNT), kernel_forms.select_forms(shape), []
    for (pass_names, forms), selected_form in zip(PASSES.items(), selected, strict=True):
        for form in kernel_forms.list_equivalent_forms(shape, forms, pass_names):
            for name in pass_names:
                seconds = kernel_forms.time_pass(arguments, form, name)
                result = {"width": shape.width, "planes": shape.has_planes, "pass": name, "form": list(form)}
                result |= {"selected": form == selected_form, "microseconds": round(seconds * 1e6, 1)}
                if name == "replay":
                    flops = 2 * kernel_forms.REPLAYED_LAYERS * TOKEN_COUNT * shape.width * shape.rank
                    result["teraflops"] = round(flops / seconds / 1e12)
                else:
                    result["fraction_of_copy_bandwidth"] = round(count_bytes(shape, name) / seconds / bandwidth, 3)
                results.append(result)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--compile-only", action="store_true", help="fill Triton's cache, and time nothing")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="a CPU has no forms to time")
    flags = parser.parse_args()
    report: dict = {"forms": []}
    if flags.device == "cuda":
        shapes = [StreamShape(torch.device("cuda", 0), torch.bfloat16, *shape) for shape in SHAPES]
        for shape in shapes:
            kernel_forms.select_forms(shape)
        if not flags.compile_only:
            bandwidth = measure_copy_bandwidth()
            report = {
                "copy_bytes_per_second": bandwidth,
                "forms": [r for s in shapes for r in time_forms(s, bandwidth)],
            }
    print(json.dumps(report) if flags.json else "\n".join(map(str, report["forms"])))


if __name__ == "__main__":
    main()
