"""Peak memory of one pass by seq_len, with windows and packed documents: python -m benchmarks.long_rows"""

import torch
from torch.profiler import ProfilerActivity, profile

from ds_lowrank import LowRankConfig, LowRankForCausalLM

SEQ_LENS = (2048, 4096, 8192, 16384)
DOCUMENT_LENGTHS = (24, 100, 900, 1024)  # repeated to fill a sequence


def measure_peak_mib(seq_len, window, packed):
    config = LowRankConfig.from_preset("crnet-tiny", num_hidden_layers=2, num_attention_heads=2, sliding_window=window)
    model, ids = LowRankForCausalLM(config), torch.randint(256, (1, seq_len))
    positions = torch.cat([torch.arange(size) for size in DOCUMENT_LENGTHS]).repeat(1, seq_len // sum(DOCUMENT_LENGTHS))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        model(ids, labels=ids, position_ids=positions if packed else None).loss.backward()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return changes.cumsum(0).max().item() / 2**20


if __name__ == "__main__":
    for name, *case in (("Plain", None, False), ("A window of 1,024", 1024, False), ("Packed documents", None, True)):
        peaks = (f"{measure_peak_mib(seq_len, *case):.0f}" for seq_len in SEQ_LENS)
        print(f"| {name} |", " | ".join(peaks), "|", flush=True)
