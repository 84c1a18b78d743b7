import json

import numpy as np
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from ds_lowrank.cli import main
from ds_lowrank.data import PADDING, load_tokenizer
from ds_lowrank.inference.analyze import analyze_activations, measure_approximations
from tests.support import make_tiny_model, make_token_ids


def compute_svd_error(matrix, rank, relative_to):
    return np.linalg.norm(np.linalg.svd(matrix, compute_uv=False)[rank:]) / np.linalg.norm(relative_to)


@pytest.mark.parametrize("seed", range(8))
def test_approximation_errors_match_truncated_svd(seed):
    generator = np.random.default_rng(seed)
    shape, rank = generator.integers(20, 60, 2), int(generator.integers(1, 10))
    previous = generator.normal(size=shape) * generator.exponential(size=shape[1])
    output = generator.uniform(-1, 1) * previous + generator.normal(size=shape) * generator.exponential(size=shape[1])
    actual = measure_approximations(torch.tensor(output), torch.tensor(previous), rank)
    assert actual["error"] == pytest.approx(compute_svd_error(output, rank, output))
    assert actual["difference_error"] == pytest.approx(compute_svd_error(output - previous, rank, output))
    expected = compute_svd_error(output - actual["beta"] * previous, rank, output)
    assert actual["cross_layer_error"] == pytest.approx(expected)
    grid_minimum = min(compute_svd_error(output - beta * previous, rank, output) for beta in np.linspace(-1.5, 1.5, 61))
    assert actual["cross_layer_error"] <= 1.01 * grid_minimum
    assert compute_svd_error(output, actual["effective_rank"], output) ** 2 <= 0.05
    assert compute_svd_error(output, actual["effective_rank"] - 1, output) ** 2 > 0.05


def test_analysis_recovers_betas_and_ranks():
    sequences = make_token_ids(4, 40).numpy()
    sequences[3, 20:] = PADDING
    crnet = make_tiny_model((0.4, 0.9), b_init_scale=1.0).eval()
    upper = analyze_activations(crnet, sequences, 16, lambda layer: None)[7:]
    assert [record["beta"] for record in upper] == pytest.approx(crnet.get_betas().flatten().tolist(), abs=0.01)
    assert all(record["cross_layer_error"] < 0.1 * record["error"] for record in upper)
    cola = analyze_activations(make_tiny_model(projection="cola").eval(), sequences, 16, lambda layer: None)
    assert all(record["effective_rank"] <= 16 and record["error"] < 1e-5 for record in cola)


@pytest.fixture(params=["gpt2", "llama"])
def model_directory(request, tmp_path):
    shape = {"vocab_size": 257, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    shape |= {"max_position_embeddings": 64, "bos_token_id": 256, "eos_token_id": 256}
    if request.param == "gpt2":
        model = GPT2LMHeadModel(GPT2Config(**shape))
    else:
        model = LlamaForCausalLM(LlamaConfig(**shape, intermediate_size=48, num_key_value_heads=1))
    model.save_pretrained(tmp_path / request.param)
    load_tokenizer("bytes").save_pretrained(tmp_path / request.param)
    return tmp_path / request.param


def test_analyze_subcommand_reports_every_layer_and_site(model_directory, tmp_path, capfd):
    argv = ["analyze", "--model", str(model_directory), "--seq-len", "32", "--eval-tokens", "128"]
    argv += ["--output", str(plot := tmp_path / "plot.png")]
    assert main([*argv, "--json"]) == 0
    mlp_sites = ["gate", "up", "down"] if model_directory.name == "llama" else ["up", "down"]
    actual = [(record["layer"], record["site"]) for record in json.loads(capfd.readouterr().out)["records"]]
    assert actual == [(layer, site) for layer in (1, 2, 3) for site in ["q", "k", "v", "o", *mlp_sites]]
    assert main(argv) == 0
    assert "mean" in capfd.readouterr().out and plot.read_bytes().startswith(b"\x89PNG")

    (user_file := tmp_path / "user.png").write_text("user data")
    for extra_argv, cause in [
        (["--seq-len", "65"], "max_position_embeddings, 64"),
        (["--rank", "99"], "too few"),
        (["--model", str(tmp_path)], "Cannot load the model"),
        (["--output", str(user_file)], "not written by"),
    ]:
        assert main([*argv, *extra_argv]) == 2
        assert cause in capfd.readouterr().err
    assert user_file.read_text() == "user data"
