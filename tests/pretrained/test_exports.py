"""What `export` writes, and `eval` and `generate` on it and on transformers' own models."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from ds_lowrank import LowRankForCausalLM
from ds_lowrank.cli import main
from ds_lowrank.data import load_tokenizer
from tests.support import SCALINGS, make_tiny_model, make_token_ids

STORED = Path(__file__).parents[1] / "stored" / "version-1"
TEXT = "A layer adds to the one below it."


@pytest.fixture(autouse=True)
def run_cli(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text(TEXT)

    def run_cli(*argv, exit_code=0):
        capfd.readouterr()
        assert main([str(word) for word in argv]) == exit_code
        output = capfd.readouterr()
        return output.err if exit_code else json.loads(output.out) if "--json" in argv else output.out

    return run_cli


def save_model(model, name="saved"):
    model.save_pretrained(name)
    load_tokenizer("bytes").save_pretrained(name)
    return model.eval()


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"rope_scaling": SCALINGS["llama3"], "tie_word_embeddings": True, "head_dim": 8}, "Llama"),
        ({"family": "olmo", "head_dim": 8}, "Olmo2"),
        ({"family": "olmo", "sliding_window": 5, "rope_scaling": SCALINGS["yarn"]}, "Olmo3"),
        ({"family": "qwen3", "sliding_window": 5, "num_key_value_heads": 2}, "Qwen3"),
        ({"sliding_window": 5}, "LowRank"),
    ],
    ids=str,
)
def test_full_rank_model_exports_as_hf_architecture(fields, name, run_cli):
    model = save_model(make_tiny_model(projection="full", vocab_size=320, initializer_range=0.1, **fields))
    run_cli("export", "saved", "--output", "model")
    run_cli("export", "model", "--output", "again")
    for directory in ("model", "again"):
        loaded = AutoModelForCausalLM.from_pretrained(directory)
        assert [type(loaded).__name__] == loaded.config.architectures == [f"{name}ForCausalLM"]
        assert any(Path(directory).glob("*.py")) == ("trust_remote" in Path(directory, "README.md").read_text("utf-8"))
        assert any(Path(directory).glob("*.py")) == (name == "LowRank")
        torch.testing.assert_close(loaded(make_token_ids()).logits, model(make_token_ids()).logits, atol=1e-4, rtol=0)
    assert torch.equal(
        LowRankForCausalLM.from_pretrained("model")(make_token_ids()).logits, model(make_token_ids()).logits
    )
    Path("again/reading.json").unlink()  # so eval loads it through transformers
    actual, expected = (
        run_cli("eval", directory, "--data", "a.txt", "--json")["loss"] for directory in ("model", "again")
    )
    assert actual == pytest.approx(expected, rel=1e-5)


def test_model_card_describes_run_and_example_executes(run_cli, capfd):
    record = shutil.copytree(STORED / "run", Path("run")) / "run.json"
    content = json.loads(record.read_text())
    content["settings"]["data"] = ["/home/someone/a.txt", "b`|\n<script>.txt"]
    record.write_text(json.dumps(content))
    run_cli("export", "run", "--output", "model")
    card = Path("model/README.md").read_text("utf-8")
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[1])  # of its checkpoint
    assert "| Data | `a.txt`, `b????script?.txt` |" in card and f"| Tokens | {last['tokens']:,} |" in card
    exec(card.split("```")[1].removeprefix("python").replace("path/to/this/directory", "model"), {})
    assert capfd.readouterr().out.startswith("The state of")


def test_added_eos_token_ends_generation(run_cli):
    run_cli("export", STORED / "run", "--output", "model")
    model, tokenizer = AutoModelForCausalLM.from_pretrained("model"), AutoTokenizer.from_pretrained("model")
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    assert tokenizer.eos_token_id < model.config.vocab_size  # so no resize is needed
    ids = torch.tensor([[5, 6, 7, tokenizer.eos_token_id]])
    optimizer = torch.optim.Adam(model.train().parameters(), lr=0.03)
    for _ in range(40):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    assert torch.equal(model.eval().generate(ids[:, :1], eos_token_id=tokenizer.eos_token_id, max_new_tokens=9), ids)


def make_gpt2():
    config = GPT2Config(vocab_size=257, n_embd=16, n_layer=2, n_head=2, n_positions=64, initializer_range=0.3)
    config.bos_token_id = config.eos_token_id = 256
    return GPT2LMHeadModel(config)


def test_eval_matches_hf_model_loss(run_cli):
    model, ids = save_model(make_gpt2()), torch.tensor([[256, *TEXT.encode(), 256]])
    actual = run_cli("eval", "saved", "--data", "a.txt", "--json")
    assert (actual["loss"], actual["tokens"]) == (pytest.approx(model(ids, labels=ids).loss.item()), len(TEXT) + 1)
    assert "64 positions" in run_cli("eval", "saved", "--data", "a.txt", "--seq-len", 65, exit_code=2)
    assert "not one of ds-lowrank's" in run_cli("export", "saved", "--output", "model", exit_code=2)
    assert "no directory" in run_cli("eval", "owner/absent", "--data", "a.txt", exit_code=2)


@pytest.mark.parametrize("make_model", [make_gpt2, lambda: make_tiny_model(0.5, vocab_size=257, initializer_range=0.3)])
def test_batched_generate_matches_greedy_decoding(make_model, run_cli):
    model, tokenizer, prompts = save_model(make_model()), load_tokenizer("bytes"), ["A second", "x", ""]
    actual = run_cli("generate", "saved", "--prompt", *prompts, "--temperature", 0, "--max-new-tokens", 9, "--json")
    for prompt, result in zip(prompts, actual, strict=True):
        ids = torch.tensor([list(prompt.encode()) or [256]])
        for _ in range(9):
            ids = torch.cat((ids, model(ids).logits[:, -1:].argmax(-1)), 1)
        assert prompt + result["continuation"] == tokenizer.decode(ids[0], skip_special_tokens=True)


def test_generate_is_seeded_and_prints_no_control_characters(run_cli):
    run_cli("export", STORED / "run", "--output", "model")
    run, export, other = (
        run_cli("generate", path, "--prompt", "The", "--temperature", 9, "--seed", seed)
        for path, seed in ((STORED / "run", 1), ("model", 1), ("model", 2))
    )
    assert run == export != other and run.startswith("The")
    assert not {chr(code) for code in range(32)} - {"\n", "\t"} & set(run + other)
    assert "no effect" in run_cli("generate", "model", "--temperature", 0, "--top-p", 0.5, exit_code=2)
