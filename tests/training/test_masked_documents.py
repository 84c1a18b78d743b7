"""--mask-documents from end to end. tests/model/test_attention.py has its gradients in each mode."""

import json

import pytest
import torch

from ds_lowrank.cli import main
from ds_lowrank.pretrained.source import open_model
from ds_lowrank.runs.record import read_metrics
from tests.planning.support import measure_and_predict
from tests.training.support import run_train

# These pack into four sequences of 16 tokens, EOS included, so an epoch is one global batch.
DOCUMENTS = ["one", "two words", "x", "a longer one it", "ab", "cdefg", "hijklm", "seven 7", "eight 8"]


def compute_per_document_loss(model):
    documents = [torch.tensor([[*text.encode(), 256]]) for text in DOCUMENTS]
    total = sum(model(ids, labels=ids, num_items_in_batch=1).loss.item() for ids in documents)
    return total / sum(map(len, DOCUMENTS))


def test_masking_separates_documents_in_training_validation_and_export(rank_pool, tmp_path, capfd):
    data, run = tmp_path / "a.jsonl", tmp_path / "run"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    settings = {"data": (str(data),), "mask_documents": True, "micro_batch": 1, "save_every": 1, "keep": 9}
    assert "Finished" in rank_pool(2).run(
        run_train, run, **settings, lr=0.03, eval_data=("demo-validation",), eval_tokens=900
    )
    *_, last = read_metrics(run)
    step_5_model = open_model(run / "checkpoints" / "step-000000005").model
    assert last["loss"] == pytest.approx(compute_per_document_loss(step_5_model), rel=1e-5)

    def run_eval(*argv):
        capfd.readouterr()
        assert main(["eval", *map(str, argv), "--json"]) == 0
        return json.loads(capfd.readouterr().out)

    assert run_eval(run, "--eval-tokens", 900)["loss"] == pytest.approx(last["validation"]["loss"], rel=1e-5)
    assert main(["export", str(run), "--output", str(tmp_path / "model")]) == 0
    masked = run_eval(tmp_path / "model", "--data", data, "--seq-len", 128)
    assert masked["loss"] == pytest.approx(compute_per_document_loss(open_model(run).model), rel=1e-5)
    padded = run_eval(tmp_path / "model", "--data", data, "--padded")
    assert masked["bits_per_byte"] == pytest.approx(padded["bits_per_byte"], rel=1e-5)
    assert run_eval(run, "--data", data, "--no-mask-documents")["tokens"] == masked["tokens"] + len(DOCUMENTS)
    assert "Choose one" in str(rank_pool(1).run(run_train, tmp_path / "both", **settings, padded=True))


@pytest.mark.parametrize(
    ("mode", "seq_len", "window"), [("checkpoint", 256, "null"), ("lowrank", 640, "null"), ("none", 640, 200)]
)
def test_memory_prediction_includes_document_masks(rank_pool, mode, seq_len, window):
    fields = ["num_hidden_layers=2", "hidden_size=32", "intermediate_size=32", "rank=8", f"sliding_window={window}"]
    job = {"set": fields, "recompute": mode, "seq_len": seq_len, "micro_batch": 2, "mask_documents": True}
    peak, activations, predicted = rank_pool(1).run(measure_and_predict, job)
    assert predicted.peak_bytes == pytest.approx(peak, rel=0.05)
    assert predicted.activation_bytes == pytest.approx(activations, rel=0.05)
