"""The manual's examples run, page by page. Added flags shrink each job, and local directories mock the hub."""

import gzip
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from ds_lowrank.cli import main
from ds_lowrank.data import load_tokenizer
from ds_lowrank.data.shards import DemoShard
from ds_lowrank.distributed.launcher import LocalLauncher
from tests.cli.support import run_command, run_main_in_rank

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.S)
ALL_PAGES = (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
PAGES = [page for page in ALL_PAGES if BLOCK.search(page.read_text("utf-8"))]
SMALL = "--set hidden_size=32 intermediate_size=48 num_hidden_layers=3 num_attention_heads=2 rank=8 --seq-len 16"
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHRINK_FLAGS = {
    "train": f"{SMALL} --global-batch 4 --micro-batch 2 --steps 2 --warmup-steps 1 --eval-tokens 64",
    "plan": "--set num_hidden_layers=3 vocab_size=320 --tile-tokens 1000000",  # each tile adds to a trace
    "profile": f"{SMALL} --trace --variants lowrank transformers",
    "sweep": f"{SMALL} --max-trials 1",
    "analyze": "--eval-tokens 256",
}
# In a run of two steps, the only checkpoint in the middle is that of the first.
SCALED = {r"--keep-every \d+": "--keep-every 1", r"step-\d{9}": "step-000000001"}
# `.ci/run` itself runs run.sh. The others need a cluster or another package.
NOT_RUN = ("./run.sh", "deepspeed --hostfile", "srun ", "lm_eval ")


def run_subcommand(rank_pool, argv):
    argv = [*argv, *SHRINK_FLAGS.get(argv[0], "").split()]
    assert (rank_pool(1).run(run_main_in_rank, argv, Path.cwd()) if argv[0] == "train" else main(argv)) == 0, argv


@pytest.fixture(scope="module")
def workspace(rank_pool, tmp_path_factory):
    """A working directory with a user's data, and the outputs that a page expects from other pages."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory := tmp_path_factory.mktemp("workspace"))
        texts = [text[:2000] for text in DemoShard("demo").texts[:8]]
        lines = [json.dumps({"text": text}) + "\n" for text in texts]
        files = {"notes/a.md": texts[0], "notes/b.txt": texts[1], "held-out/c.md": texts[2], "valid.jsonl": lines[3]}
        files["corpus/a.jsonl.gz"] = "".join(lines[4:])
        files["allenai/c4:en/dataset_dict.json"] = '{"splits": ["train", "validation"]}'
        for split, text in (("train", texts[4]), ("validation", texts[5])):  # short documents, as --padded needs
            chunks = (text[start : start + 40] for start in range(0, 2000, 40))
            files[f"allenai/c4:en/{split}/a.jsonl"] = "".join(json.dumps({"text": chunk}) + "\n" for chunk in chunks)
        files |= {"prose/a.txt": texts[5], "code/a.jsonl": lines[6], "textbooks/a.md": texts[7]}
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        for name in ("openai-community/gpt2", "google-t5/t5-base", PRETRAINED):
            load_tokenizer("bytes").save_pretrained(name)
        gpt2 = GPT2Config(vocab_size=257, n_embd=16, n_layer=2, n_head=2, bos_token_id=256, eos_token_id=256)
        GPT2LMHeadModel(gpt2).save_pretrained("openai-community/gpt2")
        shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
        LlamaForCausalLM(LlamaConfig(vocab_size=257, **shape)).save_pretrained(PRETRAINED)
        shutil.copytree(ROOT / "ds_configs", "ds_configs")
        shutil.copytree(ROOT / "tests/stored/version-1/sweep", "sweep")
        Path("memory_profiles").mkdir()
        shutil.copy(ROOT / "memory_profiles/crnet-1b-16x1024-traced.json", "memory_profiles")
        run_subcommand(rank_pool, ["prepare", "--data", "corpus", "--output", "tokens"])
        for name in ("first", "second"):
            run_subcommand(rank_pool, ["train", "--data", "tokens", "--output", f"runs/{name}"])
    return directory


def run_shell(rank_pool, code):
    for pattern, scaled in SCALED.items():
        code = re.sub(pattern, scaled, code)
    for line in code.replace("\\\n", " ").splitlines():
        if not line.startswith(NOT_RUN):
            program = re.match(r"ds-lowrank |deepspeed --module ds_lowrank ", line)
            assert program, f"no way to run {line}"
            run_subcommand(rank_pool, shlex.split(line[program.end() :], comments=True))


def run_python(_rank_pool, code):
    Path("example.py").write_text(code, encoding="utf-8")
    if "Trainer" in code:
        with LocalLauncher("example", [], 1, "cpu") as launch:
            assert launch.wait(240) == 0
    else:
        result = run_command(sys.executable, "example.py")
        assert result.returncode == 0, result.stderr


def run_json(rank_pool, code):
    Path("example.json").write_text(code, encoding="utf-8")
    run_subcommand(rank_pool, ["train", "--deepspeed_config", "example.json", "--output", "example"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page_examples_run_in_order(page, workspace, rank_pool, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "workspace"))
    blocks = BLOCK.findall(page.read_text("utf-8"))
    for output in re.findall(r"--output (\S+)", " ".join(code for _, code in blocks)):
        shutil.rmtree(output, ignore_errors=True)
    for language, code in blocks:
        {"sh": run_shell, "python": run_python, "json": run_json}[language](rank_pool, code)


def test_links_have_existing_targets():
    for page in ALL_PAGES:
        for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", name).lower().replace(" ", "-") for name in headings]
