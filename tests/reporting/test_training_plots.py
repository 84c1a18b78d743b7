import numpy as np
import pytest

from ds_lowrank.reporting import training_plots
from ds_lowrank.reporting.history import History


def make_validation(prose, code):
    def make_metrics(loss):
        return {"loss": loss, "perplexity": None, "bits_per_byte": None, "tokens": 9}

    sources = {"prose": make_metrics(prose), "code": make_metrics(code)}
    return {"validation": make_metrics((prose + code) / 2) | {"sources": sources}}


def get_points(axes, name):
    (line,) = (line for line in axes.lines if line.get_label() == name)
    return line.get_xydata()


def test_cost_plot_uses_flops_and_time_of_each_run(make_run):
    slow = {step: {"tokens_per_second": 512 / seconds} for step, seconds in ((1, 600), (2, 60), (3, 120))}
    runs = {"slow": History(make_run("slow", steps=3, step_overrides=slow)), "fast": History(make_run("fast", steps=3))}
    by_flops, by_time = training_plots.plot_cost(runs, {"slow": 10, "fast": 1000}).axes
    assert get_points(by_flops, "slow").tolist() == [[5120, 5], [10240, 2.5], [15360, 5 / 3]]
    assert get_points(by_flops, "fast")[-1, 0] == 1_536_000
    assert by_time.get_xlabel().startswith("minutes")
    assert get_points(by_time, "slow")[:, 0] == pytest.approx([10, 11, 13])
    assert get_points(by_time, "fast")[-1, 0] == pytest.approx(1536 / 900 / 60)


def test_optimizer_plot_shows_lr_and_gradient_norm(make_run):
    overrides = {1: {"lr": 0.1, "grad_norm": 2.0}, 2: {"lr": 0.2, "grad_norm": None}, 3: {"lr": 0.1, "grad_norm": 1e9}}
    run = History(make_run(steps=3, step_overrides=overrides))
    lr_axes, norm_axes = training_plots.plot_optimizer({"run": run}).axes
    assert get_points(lr_axes, "run").tolist() == [[1, 0.1], [2, 0.2], [3, 0.1]]
    assert (get_points(norm_axes, "run").tolist(), norm_axes.get_yscale()) == ([[1, 2], [3, 1e9]], "log")


def test_sources_plot_has_one_panel_per_source(make_run):
    run = History(make_run(step_overrides={3: make_validation(3.0, 2.0), 6: make_validation(2.5, 1.0)}))
    panels = training_plots.plot_sources({"run": run}, ["prose", "code"]).axes
    actual = {axes.get_title("left") or axes.get_title(): get_points(axes, "run").tolist() for axes in panels}
    assert actual == {"prose": [[1536, 3], [3072, 2.5]], "code": [[1536, 2], [3072, 1]]}


@pytest.mark.parametrize("seed", range(3))
def test_axis_limits_ignore_diverged_run(make_run, seed):
    start = int(np.random.default_rng(seed).integers(2, 30))
    diverged = {step: {"loss": 3.0 * (step - start + 2) ** 2, "grad_norm": 1e9} for step in range(start, 41)}
    diverged[40] |= make_validation(900.0, 800.0)
    healthy = {1: {"grad_norm": 2.0}, 20: make_validation(3.0, 2.0), 40: make_validation(2.5, 1.0)}
    runs = {
        "healthy": History(make_run("healthy", 40, healthy)),
        "diverged": History(make_run("diverged", 40, diverged)),
    }
    figures = [training_plots.plot_loss(runs), training_plots.plot_cost(runs, {"healthy": 1, "diverged": 1})]
    for axes in (axes for figure in figures for axes in figure.axes):
        low, high = axes.get_ylim()
        assert low < 5 / 40 < 5 < high < 6
        assert sum(len(line.get_xdata()) for line in axes.lines if line.get_marker() == "^") == 41 - start + 1
    assert 2 < training_plots.plot_optimizer(runs).axes[1].get_ylim()[1] < 4
    assert all(axes.get_ylim()[1] < 4 for axes in training_plots.plot_sources(runs, ["prose", "code"]).axes)
