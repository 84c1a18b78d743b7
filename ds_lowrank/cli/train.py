"""Train a model, or resume its run."""

from typing import Any

from ds_lowrank.settings import TrainArguments

EXAMPLE = "--model crnet-60m --data corpus/ --tokenizer openai-community/gpt2 --steps 10000 --output runs/first"


class Flags(TrainArguments):
    launch: bool = False
    """Start the deepspeed launcher on this machine's GPUs, and forward signals to its ranks"""


def run(flags: Flags, console: Any) -> None:
    import sys

    from ds_lowrank.distributed import process_group

    if flags.launch:
        import torch

        from ds_lowrank.distributed.launcher import launch_subcommand

        device = process_group.get_device_type()
        world_size = torch.cuda.device_count() if device == "cuda" else 1
        sys.exit(
            launch_subcommand([argument for argument in sys.argv[1:] if argument != "--launch"], world_size, device)
        )

    from ds_lowrank.training.entry import run_training

    run_training(flags, console)
    process_group.destroy_distributed()
