import copy
import logging
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from ds_lowrank import LowRankConfig, set_recompute
from ds_lowrank.errors import UserError
from tests.cli.support import run_command
from tests.ranks import RankPool
from tests.support import assert_within, compute_gradients, make_tiny_model, make_token_ids
from tests.training.support import ZERO3_NO_REUSE, get_master_weights


def check_sgd_step(directory, stage, lowrank_trainer, graphs=False):
    import transformers

    from ds_lowrank import Trainer

    model, ids = make_tiny_model(0.05, num_hidden_layers=6), make_token_ids(8)
    before, expected = copy.deepcopy(model).state_dict(), compute_gradients(model, "none", ids)[1]
    auto_keys = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = dict.fromkeys(auto_keys, "auto")
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": "auto", **ZERO3_NO_REUSE}
    config |= {"lowrank": {"cuda_graphs": True}} if graphs else {}
    sgd = {"optim": "sgd", "learning_rate": 1e4, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    batch = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 1, "logging_steps": 1}
    arguments = transformers.TrainingArguments(directory, deepspeed=config, gradient_checkpointing=True, **sgd, **batch)
    dataset = [{"input_ids": sequence, "labels": sequence} for sequence in ids]
    trainer = (Trainer if lowrank_trainer else transformers.Trainer)(model, arguments, train_dataset=dataset)
    trainer.train()
    after = get_master_weights(trainer.model_wrapped)
    rates = {name: 2500 if lowrank_trainer and name.endswith((".a", ".b")) else 1e4 for name in after}
    assert_within({name: (before[name] - after[name]) / rates[name] for name in after}, expected, 1e-4)
    assert model.model.recompute.mode == "lowrank"
    assert not graphs or trainer.model_wrapped.graphs.replay_count == 2
    return trainer.state.log_history[0]


@pytest.fixture(scope="module")
def trainer_pool():
    """A separate rank, because the Trainer leaves global state in its process."""
    yield (ranks := RankPool(1))
    ranks.close()


@pytest.mark.parametrize(("stage", "lowrank_trainer"), [(2, True), (3, True), (3, False)])
def test_trainer_update_matches_autograd(trainer_pool, tmp_path, stage, lowrank_trainer):
    logged = trainer_pool.run(check_sgd_step, str(tmp_path), stage, lowrank_trainer)
    assert not lowrank_trainer or 0 < logged["peak_bytes"] < logged["checkpoint_peak_bytes"]


def test_trainer_replays_graphs(trainer_pool, tmp_path):
    assert trainer_pool.run(check_sgd_step, str(tmp_path), 2, lowrank_trainer=True, graphs=True)["peak_bytes"] > 0


def create_trainer(directory, model, config, dataset, options=None, **arguments):
    """Return a Trainer for one SGD step at learning rate 1, unless `arguments` override that."""
    from transformers import TrainingArguments

    from ds_lowrank import Trainer

    sgd = {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0, "max_steps": 1}
    batch = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "remove_unused_columns": False}
    arguments = TrainingArguments(str(directory), deepspeed=config, save_strategy="no", **(sgd | batch | arguments))
    model = model() if callable(model) and not isinstance(model, torch.nn.Module) else model
    return Trainer(model, arguments, train_dataset=dataset, eval_dataset=dataset, **(options or {}))


def make_ragged_batch():
    ids = make_token_ids(4, 16)
    return ids, ids.masked_fill(torch.arange(16) >= torch.tensor([[3], [16], [7], [12]]), -100)


def compute_next_token_loss(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return F.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch


def check_loss_arguments(directory, stage, z_loss=0, shifted=False, options=None, **arguments):
    model, (ids, labels) = make_tiny_model(0.5, z_loss=z_loss), make_ragged_batch()
    reference, targets = copy.deepcopy(model), F.pad(labels[:, 1:], (0, 1), value=-100)
    set_recompute(reference, "none")
    logits, counted = reference(ids).logits[targets >= 0], targets[targets >= 0]
    loss = F.cross_entropy(logits, counted, label_smoothing=arguments.get("label_smoothing_factor", 0))
    (loss + z_loss * logits.logsumexp(-1).square().mean()).backward()
    torch.nn.utils.clip_grad_norm_(reference.parameters(), arguments.get("max_grad_norm", math.inf))

    dataset = [{"input_ids": sequence, "labels": target} for sequence, target in zip(ids, labels, strict=True)]
    if shifted:  # shift_labels take precedence over labels
        dataset = [
            {"input_ids": sequence, "labels": sequence, "shift_labels": target}
            for sequence, target in zip(ids, targets, strict=True)
        ]
    config = {"zero_optimization": {"stage": stage}, "lowrank": {"lr_factor": 1}}
    trainer = create_trainer(directory, model, config, dataset, options, learning_rate=100, **arguments)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    trainer.train()
    after, named = get_master_weights(trainer.model_wrapped), dict(reference.named_parameters())
    actual = {name: (named[name].detach() - after[name]) / 100 for name in named}
    assert_within(actual, {name: parameter.grad for name, parameter in named.items()}, 1e-3)


@pytest.mark.parametrize(
    ("stage", "case"),
    [
        (2, {"label_smoothing_factor": 0.3}),
        (3, {"label_smoothing_factor": 0.3, "z_loss": 0.01, "shifted": True}),
        (0, {"z_loss": 0.01, "average_tokens_across_devices": False}),
        (2, {"average_tokens_across_devices": False}),
        (3, {"average_tokens_across_devices": False, "max_grad_norm": 10}),
        (1, {"options": {"compute_loss_func": compute_next_token_loss}}),
        (3, {"max_grad_norm": 0.1}),
    ],
)
def test_trainer_loss_arguments_apply_to_evaluation_and_training(trainer_pool, tmp_path, stage, case):
    trainer_pool.run(check_loss_arguments, tmp_path, stage, **case)


def describe_training(directory, config, optimizer_class=None, dtype=None, **arguments):
    """Train one step. Return the mean change of β, the dtype and the warnings as text, or the UserError's message."""
    notes, handler = [], logging.Handler()
    handler.emit = lambda record: notes.append(record.getMessage())
    logging.getLogger("ds_lowrank").addHandler(handler)
    shape = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    dataset = [{"input_ids": sequence, "labels": sequence} for sequence in make_token_ids()]

    def model():  # after the arguments, so that ZeRO-3 builds it sharded
        return AutoModelForCausalLM.from_config(LowRankConfig(num_attention_heads=2, dtype=dtype, **shape))

    options = {}
    if optimizer_class:
        model = model()
        options["optimizers"] = (optimizer_class(model.parameters(), lr=0.03), None)
    config = config | dict.fromkeys(("train_batch_size", "gradient_accumulation_steps"), "auto")
    try:
        trainer = create_trainer(directory, model, config, dataset, options, **{"optim": "adamw_torch"} | arguments)
        trainer.train()
    except UserError as error:
        return str(error)
    finally:
        logging.getLogger("ds_lowrank").removeHandler(handler)
    weights = get_master_weights(trainer.model_wrapped)
    deltas = [abs(weight.item() - 0.5) for name, weight in weights.items() if "beta" in name]
    return f"β moved {sum(deltas) / len(deltas):.1g} in {trainer.model.dtype}. {' '.join(notes)}"


STAGE_2 = {"zero_optimization": {"stage": 2}}
ADAMW = STAGE_2 | {"optimizer": {"type": "AdamW"}}
SMALL_LR = {"learning_rate": 1e-4}


@pytest.mark.parametrize(
    ("config", "case", "expected"),
    [
        ({"zero_optimization": {"stage": 0}}, SMALL_LR | {"dtype": "bfloat16"}, "moved 0.0001 in torch.float32"),
        ({"zero_optimization": {"stage": 3}}, SMALL_LR | {"dtype": "bfloat16"}, "moved 0.0001 in torch.float32"),
        (STAGE_2, SMALL_LR | {"bf16": True, "use_cpu": True}, "moved 0.0001 in torch.bfloat16"),
        (ADAMW, {"learning_rate": 0.02}, "moved 0.02"),
        (STAGE_2, {"optimizer_class": torch.optim.Adam}, "moved 0.03"),
        (STAGE_2, {"optim": "adafactor"}, "Adafactor cannot train under ZeRO stage 2"),
        (ADAMW, {"optim": "adafactor"}, "optim has no effect: the ds_config chooses the optimizer"),
        (STAGE_2 | {"lowrank": {"lr": 0.04}}, {}, "0.04 in torch.float32. TrainingArguments: learning_rate has no"),
        (STAGE_2 | {"lowrank": {"steps": 9}}, {}, "have no effect: steps"),
        (STAGE_2 | {"scheduler": {"type": "WarmupLR"}}, {}, "lr_scheduler_type has no effect"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_trainer_argument_takes_effect_or_warns(trainer_pool, tmp_path, config, case, expected):
    assert expected in trainer_pool.run(describe_training, tmp_path, config, **case)


def check_muon_step(directory, stage):
    model, ids = make_tiny_model(0.5), make_token_ids()
    reference = copy.deepcopy(model)
    matrices = {name: p for name, p in reference.named_parameters() if "proj" in name and p.ndim == 2}
    before = {name: matrix.detach().clone() for name, matrix in matrices.items()}
    reference(input_ids=ids, labels=ids).loss.backward()
    torch.optim.Muon(matrices.values(), lr=0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw").step()
    config = {"zero_optimization": {"stage": stage}, "lowrank": {"optimizer": "muon", "lr_factor": 1}}
    dataset = [{"input_ids": sequence, "labels": sequence} for sequence in ids]
    trainer = create_trainer(directory, model, config, dataset, learning_rate=0.01, optim="adamw_torch")
    trainer.train()
    updates = (get_master_weights(trainer.model_wrapped), matrices)
    assert_within(*({name: after[name].detach() - before[name] for name in before} for after in updates), 0.15)


@pytest.mark.parametrize("stage", [0, 3])
def test_trainer_muon_update_matches_torch(trainer_pool, tmp_path, stage):
    trainer_pool.run(check_muon_step, tmp_path, stage)


def test_training_arguments_initialize_distributed_but_import_does_not(tmp_path):
    script = f"""
import sys, torch, transformers, ds_lowrank.training.hf_trainer
assert not torch.distributed.is_initialized()
transformers.TrainingArguments({str(tmp_path)!r}, deepspeed={STAGE_2})
import deepspeed
assert torch.distributed.is_initialized() and deepspeed.comm.comm.cdb.shm_comm_op is None
"""
    result = run_command(sys.executable, "-c", script)
    assert result.returncode == 0, result.stderr


TEXTS = [" ".join(["low", "rank", "streams", "run", "backwards"][n % 5 :] * (1 + n % 3)) for n in range(32)]


def run_ported_script(directory, stage, scheduler, precision, optimizer, resume=None):
    """Run a typical script and ds_config for transformers' Llama, with the Trainer and the config class changed."""
    from transformers import DataCollatorForLanguageModeling, TrainingArguments

    from ds_lowrank import Trainer
    from ds_lowrank.data import load_tokenizer

    config = dict.fromkeys(("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto")
    config |= {"zero_optimization": {"stage": stage}, "bf16": {"enabled": "auto"}}
    config["optimizer"] = {"type": optimizer, "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
    if scheduler:
        rates = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
        config["scheduler"] = {"type": "WarmupDecayLR", "params": rates | {"warmup_type": "linear"}}
    batch = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 32}
    rates = {"learning_rate": 0.01, "warmup_steps": 2, "weight_decay": 0.1, "max_steps": 6}
    intervals = {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 3, "save_steps": 3}
    arguments = TrainingArguments(
        str(directory), deepspeed=config, bf16=precision == "bf16", use_cpu=True, **batch, **rates, **intervals
    )
    tokenizer = load_tokenizer("bytes")
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LowRankConfig(vocab_size=len(tokenizer), **shape))
    dataset, pad = [tokenizer(text) for text in TEXTS], DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = Trainer(model, arguments, pad, train_dataset=dataset, eval_dataset=dataset, processing_class=tokenizer)
    trainer.train(resume and str(resume))
    trainer.save_model(str(directory / "model"))
    return trainer.state.log_history


@pytest.mark.parametrize(
    ("stage", "scheduler", "precision", "optimizer"),
    [
        *((0, True, "bf16", "AdamW"), (2, False, "fp32", "AdamW")),
        *((2, True, "bf16", "AdamW"), (3, True, "fp32", "AdamW")),
        *((0, True, "bf16", "Muon"), (2, False, "fp32", "Muon"), (3, True, "bf16", "Muon")),
    ],
)
def test_ported_script_trains_evaluates_resumes_and_saves(
    trainer_pool, tmp_path, stage, scheduler, precision, optimizer
):
    def get_logged(history, name):
        return [entry[name] for entry in history if name in entry]

    run, case = tmp_path / "uninterrupted", (stage, scheduler, precision, optimizer)
    history = trainer_pool.run(run_ported_script, run, *case)
    rates = [0] * scheduler + [0, 0.005, 0.01, 0.0075, 0.005, 0.0025]  # DeepSpeed's schedulers run a step behind
    assert get_logged(history, "learning_rate") == pytest.approx(rates[:6])
    assert get_logged(history, "loss")[0] == pytest.approx(math.log(257), rel=0.02)
    assert get_logged(history, "loss")[-1] < 0.9 * math.log(257)
    assert len({path.stat().st_mode for path in (run / "model").iterdir()}) == 1
    saved, tokenizer = (kind.from_pretrained(run / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    loss = saved(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss
    assert loss.item() == pytest.approx(get_logged(history, "eval_loss")[-1], rel=1e-3)

    resumed = trainer_pool.run(run_ported_script, tmp_path / "resumed", *case, run / "checkpoint-3")
    for name in ("loss", "learning_rate", "eval_loss"):
        assert get_logged(resumed, name) == get_logged(history, name)
