import pytest

from ds_lowrank.reporting.formatting import format_step


@pytest.mark.parametrize(("overrides", "expected"), [({"mfu": 0.412}, "  MFU 41.2%"), ({"mfu": None}, ""), ({}, "")])
def test_format_step_includes_mfu_when_known(overrides, expected):
    record = {"step": 1, "skipped": False, "loss": 2.0, "grad_norm": 1.0, "lr": 0.1, "tokens_per_second": 9000.0}
    assert f"9,000 tok/s{expected}  peak" in format_step(record | overrides | {"memory": {"peak_bytes": 1}}, 10, None)
