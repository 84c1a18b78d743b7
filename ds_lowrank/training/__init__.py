"""The three entry points (`train`, `initialize` and the Trainer), the loop, and the metrics of each step."""
