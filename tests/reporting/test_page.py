import base64
import re
import subprocess
import sys
from html import unescape
from xml.etree import ElementTree

import pytest

from ds_lowrank.cli import main
from ds_lowrank.reporting import comparison
from ds_lowrank.reporting.history import History
from ds_lowrank.reporting.inputs import read_inputs

VALIDATION = {"loss": 2.5, "perplexity": 12.2, "bits_per_byte": None, "tokens": 2000}


@pytest.fixture
def report(tmp_path):
    def run_report(*arguments):
        assert main(["report", *map(str, arguments), "--output", str(tmp_path / "report.html")]) == 0
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    return run_report


def parse_rows(page):
    rows = (re.findall(r"<t[dh]>(.*?)</t[dh]>", row, re.S) for row in re.findall(r"<tr>(.*?)</tr>", page, re.S))
    return [[unescape(cell) for cell in row] for row in rows]


def extract_svg_text(page):
    images = (ElementTree.fromstring(base64.b64decode(svg)) for svg in re.findall(r'base64,([^"]+)', page))
    return [text.text.strip("\N{ZERO WIDTH SPACE}") for svg in images for text in svg.findall(".//{*}text")]


def test_report_shows_all_input_kinds_offline(report, make_run, make_profile, make_sweep, predictions, tmp_path):
    run = make_run(step_overrides={6: {"betas": [[0.25] * 7] * 3, "validation": VALIDATION}}, prediction=predictions)
    page = report(run, make_profile().parent, make_sweep(), run / "metrics.jsonl", "--png", tmp_path / "png")
    names = ["loss", "cost", "optimizer", "speed", "profile-tiny", "profile-tiny-items", "sweep-search"]
    names += [f"run-run-{figure}" for figure in ("memory", "items", "betas", "reconstruction")]
    assert {path.name for path in (tmp_path / "png").iterdir()} == {f"{name}.png" for name in names}
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in (tmp_path / "png").iterdir())
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    for row in (
        ["run", "6", "0", "3,072", "0.8333", "12.20", "n/a", "n/a", "900", "30.0 MiB"],
        ["this run", "30.0 MiB", "measured at step 2", "n/a", ""],
        ["Z", "11.0 MiB", "0.0 MiB", "0.0 MiB"],
        ["10.0 MiB", "", "nothing fits", ""],
        ["60.0 MiB", "3", "micro_batch=3", "best-60MiB.json"],
        ["4", "timed out", "over 5 s", "log"],
    ):
        assert row in parse_rows(page)
    assert "architecture saves 6.0 MiB and recomputation saves 13.0 MiB" in page
    expected = {"20.0 MiB (0.50x)", "1,500 (1.50x)", "crashed", "0.250", "full-rank model, checkpointed (traced)"}
    assert expected <= set(extract_svg_text(page))


def test_report_lists_only_differing_settings(report, make_run):
    first, second = make_run("x/run"), make_run("y/run", lr=0.01, model={"rank": 32, "z_loss": 0.1})
    page = report(first, second)
    assert "Not a controlled comparison" in page
    table = parse_rows(page.partition("Settings that differ")[2].partition("</table>")[0])
    assert table == [
        ["setting", str(first), str(second)],
        ["ds_config.optimizer.params.lr", "0.003", "0.01"],
        ["model.z_loss", "not set", "0.1"],
    ]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ({"model": {"rank": 8, "projection": "cola"}, "recompute": "checkpoint", "world_size": 8}, {}),
        ({"lr": 0.01}, {"optimizer": ["ds_config.optimizer.params.lr"]}),
        ({"steps": 5}, {"token budget": ["reached.tokens"]}),
        ({"identity": {"seq_len": 64, "seed": 1}}, {"order": ["identity.seed"]}),
        ({"model": {"rank": 32, "hidden_size": 8}}, {"dimensions": ["model.hidden_size"]}),
        ({"validation_corpus": "other"}, {"evaluation": ["validation_corpus"]}),
        ({"model": {"rank": 32, "initializer_range": 0.1}}, {"initialisation": ["model.initializer_range"]}),
        ({"settings": {"model": "crnet-tiny", "new_trick": 1}}, {"other settings": ["settings.new_trick"]}),
        ({"changes": [{"step": 2, "setting": "world_size", "was": 8, "now": 1}]}, {}),
        (
            {"changes": [{"step": 2, "setting": "ds_config.optimizer.params.lr", "was": 0.1, "now": 0.003}]},
            {"changes at a resume": ["changed.ds_config.optimizer.params.lr"]},
        ),
    ],
)
def test_uncontrolled_settings_are_categorized(make_run, other, expected):
    runs = read_inputs([make_run("first"), make_run("second", **other)])
    summaries = [comparison.summarize_run(run, History(run.path)) for run in runs]
    assert comparison.find_uncontrolled(comparison.find_differences(runs, summaries)) == expected
    assert comparison.format_verdict(expected).startswith("Not a controlled" if expected else "A controlled")


def test_sources_and_divergence_appear_in_page_and_terminal(report, make_run, capfd):
    sources = {"prose": VALIDATION, "<code>": VALIDATION | {"perplexity": 3e200}}
    mixed = make_run("mixed", step_overrides={6: {"validation": VALIDATION | {"sources": sources}}})
    page = report(mixed, make_run("unstable", step_overrides={5: {"loss": 50.0}, 6: {"loss": 60.0}}))
    assert ["<code>", "3.00e+200", "n/a"] in parse_rows(page)
    assert {"prose", "<code>"} <= set(extract_svg_text(page))
    printed = capfd.readouterr().out
    assert re.search(r"prose +12.20 +n/a", printed)
    assert all("unstable diverged at step 5" in text and "mixed diverged" not in text for text in (page, printed))


def test_report_escapes_user_text(report, make_run, make_profile, make_sweep):
    text = r"_<script>$\bad{$ & 模型"
    page = report(make_run(text), make_profile(error=text, model=f"{text}\x1b"), make_sweep(text))
    assert "<script" not in page
    assert f"none crashed: {text}" in unescape(page)
    assert f"axis={text}" in (row[0] for row in parse_rows(page))
    assert extract_svg_text(page).count(text) == 3  # the legends of loss, cost and speed


def test_report_handles_null_metrics_and_empty_sweep(report, make_run, make_sweep):
    null_metrics = dict.fromkeys(("loss", "tokens_per_second", "reconstruction_error", "refreshes"))
    null_metrics |= {"skipped": True, "memory": {"peak_bytes": None}, "betas": [[None] * 7]}
    page = report(make_run(steps=1, step_overrides={1: null_metrics}), make_sweep(trials=[], front=[]) / "sweep.json")
    assert ["run", "1", "1", "512", *["n/a"] * 6] in parse_rows(page)
    assert ["60.0 MiB", "", "nothing fits", ""] in parse_rows(page)
    assert "skipped step" in extract_svg_text(page)


def test_report_replaces_only_generated_files(report, make_sweep, tmp_path, capsys):
    sweep, image = make_sweep(), tmp_path / "sweep-search.png"
    assert report(sweep, "--png", tmp_path) == report(sweep, "--png", tmp_path)
    image.write_text("not generated")
    for existing in (sweep / "sweep.json", sweep):
        assert main(["report", str(sweep), "--output", str(existing)]) == 2
        assert f"{existing} exists" in capsys.readouterr().err
    assert main(["report", str(sweep), "--output", str(tmp_path / "new.html"), "--png", str(tmp_path)]) == 2
    assert image.read_text() == "not generated"
    assert not (tmp_path / "new.html").exists()


def test_report_imports_no_torch(make_sweep, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "ds_lowrank", "report", make_sweep()]
    result = subprocess.run(
        [*command, "--output", tmp_path / "report.html"], capture_output=True, text=True, check=True
    )
    imported = set(result.stderr.split())
    assert "matplotlib" in imported
    assert "torch" not in imported


def test_reconstruction_plot_handles_zero_and_overflow(report, make_run):
    run = make_run(step_overrides={1: {"reconstruction_error": 0.0}, 4: {"reconstruction_error": 3.4e38}})
    assert "Largest error" in extract_svg_text(report(run))
