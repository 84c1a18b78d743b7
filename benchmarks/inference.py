"""Prompt and decoding tokens/s through `generate`, by model: python -m benchmarks.inference SIZE [BATCH_SIZE ...]

The repeats are interleaved, and the maximum is reported. Each model runs with the dynamic and the static cache, and
the ratios are against Llama with whichever is faster.
"""

import argparse
import statistics
import time
from itertools import pairwise

import torch
from transformers import AutoModelForCausalLM

from ds_lowrank import LowRankConfig
from ds_lowrank.distributed import process_group
from ds_lowrank.model.hf_configs import to_hf_config

PROMPT_TOKENS, NEW_TOKENS = 256, 32


class TokenTimer:
    """A streamer, which receives the prompt and then each new token."""

    def __init__(self):
        self.times = []

    def put(self, _tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def measure_throughput(model, ids, **options):
    """Return prompt and decoding tokens per second for `ids` of shape (batch_size, PROMPT_TOKENS)."""
    timer = TokenTimer()
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1 + NEW_TOKENS, streamer=timer, **options)
    prompt, *steps = (end - start for start, end in pairwise(timer.times))
    return ids.numel() / prompt, len(ids) / statistics.mean(steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size")
    parser.add_argument("batch_sizes", type=int, nargs="*", default=[1])
    parser.add_argument("--projections", nargs="+", default=["cola", "crnet"])
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--repeats", type=int, default=3)
    flags, device = parser.parse_args(), process_group.get_device()
    dtype = torch.float32 if flags.precision == "fp32" else torch.bfloat16

    def build_model(config):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()

    full = to_hf_config(LowRankConfig.from_preset(f"full-{flags.size}"))
    names = [f"{projection}-{flags.size}" for projection in flags.projections]
    models = {"Llama": build_model(full)} | {name: build_model(LowRankConfig.from_preset(name)) for name in names}
    entries = {
        f"{name} | {cache}": (model, {"cache_implementation": cache})
        for name, model in models.items()
        for cache in ("dynamic", "static")
    }
    for batch_size in flags.batch_sizes:
        ids = torch.randint(1, full.vocab_size, (batch_size, PROMPT_TOKENS), device=device)
        best = dict.fromkeys(entries, (0.0, 0.0))
        for _ in range(flags.repeats):
            for name, (model, options) in entries.items():
                best[name] = tuple(map(max, best[name], measure_throughput(model, ids, **options)))
        baseline = tuple(map(max, *list(best.values())[:2]))
        for name, (prompt, decoding) in best.items():
            cells = f"{prompt:,.0f} ({prompt / baseline[0]:.2f}x) | {decoding:,.1f} ({decoding / baseline[1]:.2f}x)"
            print(f"| {name} | {batch_size} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
