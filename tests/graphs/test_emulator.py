"""The emulator restricts a capture as CUDA does."""

import pytest
import torch

from ds_lowrank.graphs.emulator import EmulatedRecorder


def test_capture_changes_nothing_and_replay_runs_no_python():
    source, total, outputs = torch.ones(3), torch.zeros(3), []

    def accumulate_sine():
        outputs.append((2 * source).sin_())
        total.add_(outputs[0][None].sum(0))

    replay = EmulatedRecorder().capture_graph(accumulate_sine)
    assert total.tolist() == [0, 0, 0]
    for value in (0.25, 0.5):
        source.fill_(value)
        replay()
    assert len(outputs) == 1
    torch.testing.assert_close(outputs[0], torch.ones(3).sin())
    torch.testing.assert_close(total, torch.full((3,), 0.5).sin() + torch.ones(3).sin())


def test_replay_reads_captured_address():
    source, outputs = torch.ones(2), []
    replay = EmulatedRecorder().capture_graph(lambda: outputs.append(source + 1))
    source.data = torch.full((2,), 5.0)
    replay()
    assert outputs[0].tolist() == [2, 2]


@pytest.mark.parametrize(
    "function",
    [
        lambda values: values.sum().item(),
        lambda values: bool(values.any()),
        lambda values: values.tolist(),
        lambda values: values.cpu(),
        lambda values: values.nonzero(),
        lambda values: values[values > 0],
        lambda values: torch.tensor([1, 2]),
    ],
)
def test_capture_rejects_host_device_exchange(function):
    values = torch.arange(3.0)
    with pytest.raises(RuntimeError, match="during capture"):
        EmulatedRecorder().capture_graph(lambda: function(values))
