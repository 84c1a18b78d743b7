"""Each compiled graph is checked at first use. A mock of Inductor runs the traced graph with injected errors."""

from functools import cache

import pytest
import torch

from ds_lowrank.model.formulas import apply_swiglu
from ds_lowrank.model.loss import _compute_tile_loss
from ds_lowrank.recompute import fused_ops, fusion, reconstruction_check, stream_passes
from ds_lowrank.recompute.planes import store_planes
from ds_lowrank.recompute.self_check import SelfCheckError, check_graph
from tests.support import assert_gradient_accuracy, make_tiny_model, make_token_ids

pytestmark = pytest.mark.untraced


@pytest.fixture
def install_backend(monkeypatch):
    """A function that replaces Inductor's kernels with `run(graph, inputs)`, and returns the compiled graphs."""
    monkeypatch.setattr(fusion, "_compiler", fusion._Compiler())
    monkeypatch.setattr(fusion, "_compile_function", cache(fusion._compile_function.__wrapped__))

    def install_kernel(run, add_guards=lambda _examples: None):
        graphs = []

        def compile_graph(graph, examples, **_options):
            graphs.append(graph)
            add_guards(examples)
            return lambda *inputs: run(graph, inputs)

        monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_graph)
        return graphs

    return install_kernel


def accumulate_rows(total, values):
    total.add_(values * values)
    return (total * values).sum(-1)


def return_wrong_value(graph, inputs):
    return [output * 1.1 for output in graph(*inputs)]


def write_wrong_element(graph, inputs):
    outputs = graph(*inputs)
    next(filter(torch.is_tensor, inputs))[-1, -1] += 0.5
    return outputs


def skip_mutation(graph, inputs):
    return graph(*(value.clone() if torch.is_tensor(value) else value for value in inputs))


def return_nan(graph, inputs):
    return [output * torch.nan for output in graph(*inputs)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("faulty_run", [return_wrong_value, write_wrong_element, skip_mutation, return_nan])
def test_faulty_graph_never_runs_on_real_arguments(install_backend, caplog, faulty_run, dtype):
    graphs = install_backend(faulty_run)
    for magnitude in (0, 1, 2):  # zeros would hide most of these errors
        total, values = (magnitude * torch.randn(2, 50, 8, dtype=dtype)).unbind()
        total, expected_total = total.clone(), total.clone()
        assert torch.equal(fusion.run_fused(accumulate_rows, total, values), accumulate_rows(expected_total, values))
        assert torch.equal(total, expected_total)
        assert len(fusion.get_fallbacks()) == len(graphs) == caplog.text.count("accumulate_rows failed its check") == 1


def test_check_runs_once_on_few_rows_and_preserves_rng_state(install_backend):
    row_counts = []

    def record_rows(graph, inputs):
        row_counts.append(len(next(filter(torch.is_tensor, inputs))))
        return graph(*inputs)

    graphs, state = install_backend(record_rows), torch.get_rng_state()
    for row_count in (5000, 5000, 300):
        fusion.run_fused(accumulate_rows, torch.full((row_count, 8), torch.nan), torch.ones(row_count, 16)[:, 8:])
    assert row_counts == [19, 19, 5000, 5000, 300]
    assert len(graphs) == 1 and not fusion.get_fallbacks()
    assert torch.equal(torch.get_rng_state(), state)


def test_graph_guarded_on_row_count_is_checked_separately(install_backend):
    def guard_row_count(_examples):
        shape_env = torch._guards.TracingContext.get().fake_mode.shape_env
        shape_env.evaluate_expr(next(iter(shape_env.var_to_range)) > 100, hint=len(graphs) > 1)

    def break_second_graph(graph, inputs):
        return graph(*inputs) if graph is graphs[0] else return_wrong_value(graph, inputs)

    graphs = install_backend(break_second_graph, guard_row_count)
    fusion.run_fused(accumulate_rows, torch.ones(50, 8), torch.ones(50, 8))
    assert not fusion.get_fallbacks()
    assert fusion.run_fused(accumulate_rows, torch.ones(500, 8), torch.ones(500, 8)).eq(16).all()
    assert len(graphs) == 2 and "error of result 0" in fusion.get_fallbacks()[0]


def test_inverse_cancels_after_fallback_between_forward_and_backward(install_backend, monkeypatch):
    compiled = {stream_passes._invert_stream: fusion._compile_function(stream_passes._invert_stream)}
    monkeypatch.setattr(fusion, "_compile_function", lambda function: compiled.get(function, function))
    install_backend(skip_mutation)
    model = make_tiny_model((0.3, 1.0), intermediate_size=64).bfloat16()
    assert_gradient_accuracy(model, make_token_ids(), compile=True)
    assert ["_invert_stream" in message for message in fusion.get_fallbacks()] == [True]


def create_planes(width=64):
    return torch.empty(100, width, dtype=torch.bfloat16), torch.empty(100, width, dtype=torch.int16)


def test_check_compares_planes_as_one_fp32_value():
    def make_perturbed_update(error):
        def update_stream(value, remainder, matmul, factor):
            squares = stream_passes._update_stream(value, remainder, matmul, factor)
            store_planes(value, remainder, stream_passes.join_planes(value, remainder) * (1 + error))
            return squares

        return update_stream

    arguments = *create_planes(), torch.empty(100, 64, dtype=torch.bfloat16), torch.zeros(1)
    check_graph(stream_passes._update_stream, make_perturbed_update(2**-21), arguments)
    with pytest.raises(SelfCheckError, match="argument 0"):
        check_graph(stream_passes._update_stream, make_perturbed_update(2**-11), arguments)
    arguments = torch.empty(4, 64), torch.arange(0, 100, 27), *create_planes()
    check_graph(reconstruction_check._compute_squares, reconstruction_check._compute_squares, arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_check_detects_loss_reading_overwritten_logits(dtype):
    def read_late(logits, targets, counted, chosen, *options):
        before = logits.gather(1, targets)
        return _compute_tile_loss(logits, targets, counted, chosen, *options) + before - logits.gather(1, targets)

    logits, targets = torch.zeros(100, 500, dtype=dtype), torch.arange(100)[:, None]
    with pytest.raises(SelfCheckError, match="result 0"):
        check_graph(_compute_tile_loss, read_late, (logits, targets, targets < 0, logits[:, :1].clone(), 1e-4, True))


def test_check_covers_both_values_of_flag():
    def subtract_always(residual, subtract, *others):
        return fused_ops.subtract_output(residual, torch.ones_like(subtract), *others)

    values, flag = torch.zeros(100, 8), torch.ones(1, dtype=torch.bool)
    arguments = values, flag, values, None, None, 1e-6, values, None, None, torch.float32
    with pytest.raises(SelfCheckError):
        check_graph(fused_ops.subtract_output, subtract_always, arguments)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_check_accepts_fp32_intermediates_and_overflow(dtype):
    def scale_product(gate, up, scale):
        return apply_swiglu(gate, up, True, gate.dtype) * scale / 2

    def scale_in_fp32(gate, up, scale):
        return scale_product(gate.float(), up.float(), scale).to(dtype)

    values = torch.empty(100, 512, dtype=dtype)
    for scale in (1e-6, 1.0, 2e5):
        check_graph(scale_product, scale_in_fp32, (values, values, scale))
