"""Small models, batches and comparisons that many tests share."""

import copy
import statistics

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ds_lowrank import LowRankConfig, LowRankForCausalLM, set_recompute

TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 160}
TINY |= {"num_hidden_layers": 4, "num_attention_heads": 4, "rank": 16}
_EXTENSION = {"factor": 4.0, "original_max_position_embeddings": 8}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_EXTENSION},
    "yarn": {"rope_type": "yarn", **_EXTENSION},
}


class OperatorRecorder(TorchDispatchMode):
    """Records each operator's name, the device types of its tensors, and the largest result's element count."""

    def __init__(self):
        super().__init__()
        self.names, self.device_types, self.max_numel = [], set(), 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.names.append(operator.__name__)
        self.device_types |= {y.device.type for y in (*args, result) if isinstance(y, torch.Tensor)}
        if isinstance(result, torch.Tensor):
            self.max_numel = max(self.max_numel, result.numel())
        return result

    def count_calls(self, substring):
        return sum(substring in name for name in self.names)


def make_tiny_config(**fields):
    return LowRankConfig.from_fields(**{**TINY, **fields})


def make_tiny_model(betas=None, seed=0, **fields):
    """Norm weights differ from 1, so that omitting one changes the result. `betas` is a value or a (low, high)."""
    torch.manual_seed(seed)
    model = LowRankForCausalLM(make_tiny_config(**fields))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.7, 1.3)
    if betas is not None and model.config.projection == "crnet":
        low, high = betas if isinstance(betas, tuple | list) else (betas, betas)
        model.set_betas(torch.empty_like(model.get_betas()).uniform_(low, high))
    return model


def make_token_ids(batch_size=4, seq_len=32, seed=1, vocab_size=256):
    return torch.randint(vocab_size, (batch_size, seq_len), generator=torch.Generator().manual_seed(seed))


def compute_gradients(model, mode, run, **settings):
    """Return the loss and named gradients of a copy of `model`. `run` is token ids, or maps a model to a loss."""
    model = copy.deepcopy(model)
    set_recompute(model, mode, **settings)
    loss = run(model) if callable(run) else model(input_ids=run, labels=run).loss
    loss.backward()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def compute_errors(actual, expected):
    """Return the relative error of each tensor, with all β concatenated into one vector."""

    def merge_betas(tensors):
        betas = [tensor.flatten() for name, tensor in tensors.items() if name.endswith("beta")]
        others = {name: tensor for name, tensor in tensors.items() if not name.endswith("beta")}
        return others | ({"beta": torch.cat(betas)} if betas else {})

    assert actual.keys() == expected.keys()
    actual, expected = merge_betas(actual), merge_betas({name: expected[name] for name in actual})
    relative = {
        name: (actual[name].double() - reference.double()).norm() / reference.double().norm().clamp(min=1e-300)
        for name, reference in expected.items()
    }
    return {name: error.nan_to_num(torch.inf).item() for name, error in relative.items()}


def assert_within(actual, expected, bound):
    name, error = max(compute_errors(actual, expected).items(), key=lambda item: item[1])
    assert error <= bound, f"{name} has a relative error of {error:.2e}, above {bound:.2e}"


def assert_gradient_accuracy(model, run, **settings):
    """Against fp64, the gradients of `lowrank` are as accurate as plain autograd's in the dtype of `model`."""
    exact = compute_gradients(copy.deepcopy(model).double(), "none", run, compile=False)[1]
    plain_loss, plain = compute_gradients(model, "none", run, compile=False)
    loss, actual = compute_gradients(model, "lowrank", run, **{"compile": False} | settings)
    torch.testing.assert_close(loss, plain_loss, rtol=0.01, atol=0)
    plain, actual = compute_errors(plain, exact), compute_errors(actual, exact)
    name = max(actual, key=actual.get)
    assert actual[name] <= max(1e-4, 2 * max(plain.values())), f"{name}: {actual[name]:.2e}, against {plain[name]:.2e}"
    if model.dtype.itemsize == 2:
        assert statistics.median(actual.values()) <= 1.15 * statistics.median(plain.values())
