"""The subcommands through `main`, on valid and invalid input."""

import gzip
import io
import json
import math
import shutil
import sys
from contextlib import redirect_stderr
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from ds_lowrank.cli import SUBCOMMANDS, main
from ds_lowrank.data import DataSpec, open_corpus
from ds_lowrank.distributed import process_group
from ds_lowrank.inference.evaluate import evaluate_model
from ds_lowrank.pretrained.source import open_model
from tests.cli.support import run_command
from tests.support import make_tiny_model
from tests.training.support import SMALL_MODEL, load_metrics, run_train

DOCUMENTS = ["Déjà vu, said the first.", "A second, rather longer document follows it here.", "x", "The end."] * 3


@pytest.fixture
def run_cli(capfd):
    def run_main(*argv):
        code = main([str(argument) for argument in argv])
        output = capfd.readouterr()
        return (json.loads(output.out) if "--json" in argv else output.out) if code == 0 else (code, output.err)

    return run_main


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "données.JSONL.gz"
    lines = "".join(json.dumps({"text": text}) + "\r\n" for text in DOCUMENTS)
    path.write_bytes(gzip.compress(lines.encode("utf-8-sig")))
    return path


@pytest.fixture(scope="module", params=[(0, False), (2, True), (3, False), (3, True)], ids=str)
def run(request, rank_pool, corpus, tmp_path_factory):
    directory, (stage, tied) = tmp_path_factory.mktemp("run"), request.param
    fields = (*SMALL_MODEL, f"tie_word_embeddings={str(tied).lower()}")
    settings = {"data": str(corpus), "eval_data": str(corpus), "set": fields}
    assert "Finished" in rank_pool(2).run(run_train, directory, zero_stage=stage, **settings)
    return directory


def test_export_and_eval_agree_with_validation_in_training(run, corpus, run_cli, tmp_path):
    validation = load_metrics(run)[-1]["validation"]
    assert validation["tokens"] == sum(len(text.encode()) + 1 for text in DOCUMENTS)
    scored = run_cli("eval", run, "--micro-batch", 3, "--json")
    assert scored.pop("step") == 6
    validation.pop("sources", None)
    assert scored.pop("sources") == {str(corpus): scored}
    assert scored == pytest.approx(validation, rel=1e-5)
    run_cli("export", run, "--output", exported := tmp_path / "model")
    actual = run_cli("eval", exported, "--data", corpus, "--json")
    assert actual["perplexity"] == pytest.approx(validation["perplexity"], rel=1e-5)

    model = AutoModelForCausalLM.from_pretrained(exported)
    tokenizer = AutoTokenizer.from_pretrained(exported, padding_side="left")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings
    prompts = tokenizer(["A second", "x"], padding=True, return_tensors="pt")
    cached, uncached = (model.generate(**prompts, max_new_tokens=6, use_cache=use) for use in (True, False))
    assert torch.equal(cached, uncached)
    assert run_cli("export", run, "--output", exported)[0] == 2


@pytest.fixture(scope="module")
def exported(rank_pool, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported")
    rank_pool(2).run(run_train, directory / "run", zero_stage=3)
    assert main(["export", str(directory / "run"), "--output", str(directory / "model")]) == 0
    return directory / "model"


@pytest.mark.parametrize("absent", ["deepspeed", "ds_lowrank"])
def test_export_loads_in_fresh_process_without_package(absent, exported, tmp_path):
    """With the package, none of the export's code runs, even if it is trusted."""
    exported = shutil.copytree(exported.parent, tmp_path / "copy") / "model"
    for source in exported.glob("*.py") if absent == "deepspeed" else ():
        source.write_text("raise SystemExit(1)")
    program = f"""import sys, os; os.environ["HF_MODULES_CACHE"] = {str(tmp_path)!r}; sys.modules[{absent!r}] = None
{"import ds_lowrank" if absent == "deepspeed" else ""}
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
print(model(torch.arange(9)[None]).logits.sum().item())"""
    result = run_command(sys.executable, "-c", program, exported)
    assert result.returncode == 0, result.stderr
    expected = open_model(exported.parent / "run").model(torch.arange(9)[None]).logits.sum().item()
    assert float(result.stdout) == pytest.approx(expected)


def test_eval_executes_no_code_from_export_or_run(exported, run_cli, tmp_path):
    code_with_side_effect = f"open({str(tmp_path / 'executed')!r}, 'w')"
    for source in (exported, exported.parent / "run"):
        directory = shutil.copytree(source, tmp_path / source.name)
        for config in directory.rglob("tokenizer_config.json"):
            auto_map = {"AutoTokenizer": [None, "modeling_ds_lowrank.T"]}
            config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": auto_map}))
            (config.parent / "modeling_ds_lowrank.py").write_text(code_with_side_effect)
        assert run_cli("eval", directory, "--data", "demo-validation", "--eval-tokens", 50, "--json")["tokens"] == 50
    assert {path.suffix for path in (exported.parent / "run" / "checkpoints").rglob("*.*")} == {".json", ".safetensors"}
    assert not (tmp_path / "executed").exists()


def evaluate_tiny_model(path, batch_size, padded, uniform):
    model = make_tiny_model(0.5, vocab_size=257, initializer_range=0.2)
    model.lm_head.weight.data *= not uniform
    corpus, global_batch = open_corpus(DataSpec((str(path),))), batch_size * process_group.get_world_size()
    return evaluate_model(model, corpus.evaluation_batches(12, global_batch, padded=padded))


@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 1), (1, 5), (2, 1), (2, 11), (2, 64)])
def test_perplexity_is_token_weighted_for_any_batch_and_ranks(rank_pool, corpus, world_size, batch_size):
    evaluate = partial(rank_pool(world_size).run, evaluate_tiny_model, corpus, batch_size)
    packed, padded = evaluate(padded=False, uniform=True), evaluate(padded=True, uniform=True)
    assert [packed["perplexity"], padded["perplexity"]] == pytest.approx([257, 257], rel=1e-5)
    model, losses = make_tiny_model(0.5, vocab_size=257, initializer_range=0.2), []
    for text in DOCUMENTS:
        ids = torch.tensor([*text.encode()[:11], 256])
        losses += F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none").tolist()
    actual = evaluate(padded=True, uniform=False)
    assert (actual["tokens"], actual["perplexity"]) == (len(losses), pytest.approx(math.exp(np.mean(losses)), rel=1e-5))
    expected_bits = math.log2(257) * packed["tokens"] / len("".join(DOCUMENTS).encode())
    assert packed["bits_per_byte"] == pytest.approx(expected_bits, rel=1e-5)


def test_prepared_data_trains_with_its_own_tokenizer(rank_pool, run_cli, tmp_path):
    run_cli("prepare", "--data", "demo", "--train-tokenizer", 400, "--output", tmp_path / "tokens")
    argv = ["--data", "demo-validation", "--tokenizer", tmp_path / "tokens", "--output", tmp_path / "held-out"]
    summary = run_cli("prepare", *argv, "--json")
    assert summary["tokens"] < summary["bytes"]
    rank_pool(1).run(run_train, tmp_path / "run", data=str(tmp_path / "tokens"), eval_data="demo-validation")
    assert json.loads((tmp_path / "run" / "run.json").read_text())["model"]["vocab_size"] == 448
    assert load_metrics(tmp_path / "run")[-1]["validation"]["tokens"] == summary["tokens"]


def capture_errors(argv):
    with redirect_stderr(io.StringIO()) as errors:
        return main(argv), errors.getvalue()


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("--data missing.jsonl", "missing.jsonl"),
        ("--deepspeed_config missing.json", "missing.json"),
        ("--model missing.json", "missing.json"),
        ("--model crnet-2b", "no preset 'crnet-2b'"),
        ("--set rank=999", "rank 999 is impossible"),
        ("--set rank", "KEY=VALUE"),
        ("--set vocab_size=100", "past the model's vocabulary"),
        ("--data IDS --token-dtype uint16", "999"),
        ("--micro-batch 0", "--micro-batch"),
        ("--seq-len 16000000", "above the limit"),
        ("--micro-batch 3 --global-batch 8", "global batch of 8 is impossible"),
        ("--model full-tiny --recompute lowrank", "needs a cola or crnet model"),
        ("--budget 24", "ambiguous"),
        ("--budget 1MiB", "Nothing fits"),
        ("--seq-length 5", "Did you mean '--seq-len'"),
        ("--steps many", "--steps"),
    ],
)
def test_user_error_exits_2_with_one_message_and_writes_nothing(rank_pool, tmp_path, argv, cause):
    np.full(5000, 999, np.uint16).tofile(tmp_path / "ids.bin")
    argv = ["train", "--output", str(tmp_path / "run"), *argv.replace("IDS", str(tmp_path / "ids.bin")).split()]
    code, message = rank_pool(1).run(capture_errors, argv)
    assert (code, message.count("\n")) == (2, 1)
    assert cause in message
    assert not (tmp_path / "run").exists()


def test_print_every_limits_output_but_not_metrics(rank_pool, tmp_path):
    output = rank_pool(1).run(run_train, tmp_path, steps=7, print_every=3)
    assert [line.split()[1] for line in output.splitlines() if "tok/s" in line] == ["1/7", "3/7", "6/7", "7/7"]
    assert len(load_metrics(tmp_path)) == 7


def test_out_of_memory_prints_one_message(run, run_cli, monkeypatch):
    target = "ds_lowrank.inference.evaluate.evaluate_model"
    monkeypatch.setattr(target, lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    code, message = run_cli("eval", run)
    assert (code, message.count("\n"), "Out of memory" in message) == (1, 1, True)


@pytest.mark.parametrize("name", ["eval", "export"])
def test_invalid_model_path_is_reported(run_cli, tmp_path, name):
    for path in (tmp_path / "missing", tmp_path):
        code, message = run_cli(name, path, *(["--output", tmp_path.parent / "out"] if name == "export" else []))
        assert (code, str(path) in message) == (2, True)


def test_subcommand_help_has_example_and_imports_no_torch():
    for name in SUBCOMMANDS:
        result = run_command(sys.executable, "-X", "importtime", "-m", "ds_lowrank", name, "--help")
        assert f"example:\n  ds-lowrank {name} " in result.stdout
        assert "torch" not in result.stderr
