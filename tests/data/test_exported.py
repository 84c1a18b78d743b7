"""An export reads text as its run does."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast, T5Tokenizer

from ds_lowrank.cli import main
from ds_lowrank.data import load_tokenizer
from ds_lowrank.data.encoder import Encoder
from tests.data.support import write_file

STORED = Path(__file__).parents[1] / "stored" / "version-1"


@pytest.fixture
def update_settings():
    """A stored run, whose settings can be rewritten."""
    record = shutil.copytree(STORED / "run", Path("run")) / "run.json"

    def with_settings(**settings):
        content = json.loads(record.read_text())
        content["settings"] |= settings
        record.write_text(json.dumps(content))

    return with_settings


@pytest.fixture
def run_eval(capfd):
    def run_eval(arguments):
        capfd.readouterr()
        assert main(["eval", *arguments.split(), "--json"]) == 0
        return {name: value for name, value in json.loads(capfd.readouterr().out).items() if name != "step"}

    return run_eval


@pytest.mark.parametrize(
    "settings",
    [{}, {"whole_files": True}, {"padded": True, "seq_len": 40}, {"text_column": "body"}],
    ids=str,
)
def test_eval_scores_run_and_exports_equally(settings, update_settings, run_eval):
    shutil.copy(STORED / "text.txt", "a.txt")
    write_file("b.csv", "text,body\nthe one,the other column")
    update_settings(eval_data=["a.txt", "b.csv"], **settings)
    assert main(["export", "run", "--output", "model"]) == main(["export", "model", "--output", "again"]) == 0
    expected = run_eval("run")
    for name in ("run", "model", "again"):
        assert run_eval(f"{name} --data a.txt b.csv") == expected
    assert run_eval("model --data a.txt --no-padded --whole-files") != run_eval("model --data a.txt --no-whole-files")
    assert run_eval(f"model --data {write_file('c.jsonl', ['only the usual column'])}")["tokens"]


def test_eval_reads_same_tokens_for_stored_export_and_run(run_eval):
    data = f"--data {STORED / 'text.txt'} --seq-len 16"
    assert run_eval(f"{STORED / 'model'} {data}")["tokens"] == run_eval(f"{STORED / 'run'} {data}")["tokens"] == 210


def test_eval_tokens_are_divided_among_sources(update_settings, run_eval):
    for name, text in {"a.txt": "The layer above. " * 99, "b.txt": "0123456789" * 99, "c.txt": "1234"}.items():
        write_file(name, text)
    actual = run_eval("run --data a.txt b.txt c.txt --eval-tokens 105")
    assert {name: result["tokens"] for name, result in actual["sources"].items()} == {
        "a.txt": 50,
        "b.txt": 50,
        "c.txt": 5,
    }
    assert actual["sources"]["b.txt"]["loss"] == run_eval("run --data b.txt --eval-tokens 50")["loss"]
    total_loss = sum(result["loss"] * result["tokens"] for result in actual["sources"].values())
    assert actual["loss"] == pytest.approx(total_loss / 105)


@pytest.mark.parametrize("command", ["eval run --data demo-validation --eval-tokens 9", "export run --output model"])
def test_mismatched_tokenizer_is_rejected(command, update_settings, capfd):
    assert main([*command.split(), "--tokenizer", "bytes"]) == 2
    assert "other token ids" in capfd.readouterr().err
    assert main([*command.split(), "--tokenizer", str(STORED / "tokens")]) == 0


def make_word_tokenizer(template, **special):
    vocabulary = {word: n for n, word in enumerate(["<unk>", "<s>", "</s>", "red", "blue", "a"])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(single=template, special_tokens=[("<s>", 1), ("</s>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", **special)


def make_t5_tokenizer():
    tokens = ["<pad>", "</s>", "<unk>", "▁", "▁red", "▁blue", "a"]
    return T5Tokenizer(vocab=[(token, -1.0) for token in tokens], extra_ids=2)


@pytest.mark.parametrize(
    "make_tokenizer",
    [
        make_t5_tokenizer,
        lambda: make_word_tokenizer("<s> $A", eos_token="</s>"),
        lambda: make_word_tokenizer("<s> $A </s>", sep_token="</s>"),
    ],
    ids=["t5", "llama", "bert"],
)
def test_exported_tokenizer_matches_training_and_parses_special_tokens(make_tokenizer, update_settings):
    source = make_tokenizer()
    source.chat_template = "{{ messages[0]['content'] }} </s>"
    source.save_pretrained("given")
    shutil.rmtree("run/tokenizer")
    load_tokenizer("given").save_pretrained("run/tokenizer")  # as `train` does
    assert main(["export", "run", "--output", "model"]) == 0
    exported, encoder = AutoTokenizer.from_pretrained("model"), Encoder(load_tokenizer("given"))
    *prompt, end = encoder.encode(["red blue"])[0].tolist()
    assert source("red blue").input_ids != prompt
    assert dict(exported("red blue")) == {"input_ids": prompt, "attention_mask": [1, 1]}
    assert exported("red blue" + exported.eos_token).input_ids == [*prompt, end]
    chat = [{"role": "user", "content": "red"}]
    assert exported.apply_chat_template(chat)["input_ids"] == source.apply_chat_template(chat)["input_ids"]
    assert json.loads(Path("model/generation_config.json").read_text())["eos_token_id"] == end
    assert Encoder(load_tokenizer("model")).identity == encoder.identity


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_exported_file_modes_follow_umask(umask, mode, update_settings):
    previous_umask = os.umask(umask)
    try:
        assert main(["export", "run", "--output", "model"]) == 0
    finally:
        os.umask(previous_umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("model").iterdir()} == {mode}
