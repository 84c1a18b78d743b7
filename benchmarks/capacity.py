"""The largest model and the longest sequence that fit one GPU, by the planner: python -m benchmarks.capacity"""

from ds_lowrank.planning.candidates import SearchContext
from ds_lowrank.planning.memory_requirements import is_within_budget
from ds_lowrank.settings import PlanArguments

SIZES = ("60m", "130m", "350m", "1b", "7b", "13b")
SEQ_LEN_STEP, MAX_SEQ_LEN = 4096, 1 << 19
DEFAULT_STATE = {"deepspeed_config": "zero3", "optimizer": "adamw"}
LEAN_STATE = {"deepspeed_config": "zero3-lean", "optimizer": "muon"}


def can_fit(model: str, seq_len: int, gibibytes: int, state: dict) -> bool:
    flags = PlanArguments(model=model, seq_len=seq_len, micro_batch=1, device="cuda", **state)
    return is_within_budget(SearchContext.from_flags(flags).resolve_config(), gibibytes << 30)


def find_max_seq_len(model: str, gibibytes: int) -> str:
    low, high = 0, MAX_SEQ_LEN // SEQ_LEN_STEP
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if can_fit(model, middle * SEQ_LEN_STEP, gibibytes, DEFAULT_STATE) else (low, middle)
    return f"{low * SEQ_LEN_STEP // 1024}k" if low else "none"


def find_largest_size(projection: str, gibibytes: int, state: dict) -> str:
    return next((size for size in SIZES[::-1] if can_fit(f"{projection}-{size}", 2048, gibibytes, state)), "none")


if __name__ == "__main__":
    for gibibytes in (16, 24, 48, 80):
        projections = ("crnet", "cola", "full")
        cells = [
            " / ".join(find_largest_size(name, gibibytes, state) for name in projections)
            for state in (DEFAULT_STATE, LEAN_STATE)
        ]
        cells.append(" / ".join(find_max_seq_len(f"{name}-1b", gibibytes) for name in projections))
        print(f"| {gibibytes} GiB | {' | '.join(cells)} |", flush=True)
