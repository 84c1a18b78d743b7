"""The text with which a check ends. results.jsonl has everything that this omits."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from benchmarks.gpu_check.catalog import PROFILES
from benchmarks.gpu_check.protocol import GIB, PASSED

Result = dict[str, Any]
_MAX_SECTION_CHARACTERS = {
    "problems": 2000,
    "tests": 900,
    "train": 700,
    "profiles": 3200,
    "kernels": 2000,
    "stream": 900,
}
_KERNEL_COUNT, _KERNEL_NAME_WIDTH = 11, 56
_CHECKPOINTED_BASELINES = ("transformers", "transformers-compiled", "transformers-liger", "full-rank-checkpoint")


def _get_row(result: Result) -> dict[str, Any]:
    return result["profile"]["rows"][0]


def _format_problems(results: list[Result]) -> Iterator[str]:
    """Jobs with the same message share a line."""
    names_by_message: dict[str, list[str]] = {}
    for result in results:
        messages = [f"{result['status']}, {result['error']}"] if result["status"] != PASSED else []
        messages += [f"warning, {warning}" for warning in result.get("warnings", ())]
        for message in messages:
            names_by_message.setdefault(message[:260], []).append(result["name"])
    for message, names in names_by_message.items():
        yield f"{' '.join(names)}: {message}"


def _format_tests(results: list[Result]) -> Iterator[str]:
    for result in (result for result in results if "failures" in result):
        failures = result["failures"]
        yield f"tests: {result['passed_count']} passed, {len(failures)} failed, {result['skipped_count']} skipped"
        for name, message in failures.items():
            yield f"  {name}: {' '.join(message.split())[-100:]}"


def _format_training(results: list[Result]) -> Iterator[str]:
    for result in (result for result in results if "losses" in result):
        yield (
            "{name}: killed at step {killed_at_step}, resumed from {resumed_from_step}; {skipped_steps} skipped steps; "
            "graph captures {captures_before_kill} at the kill, {captures_at_end} at the end; final loss {loss}\n"
            "  loss difference from eager: first steps {first_steps_loss_difference:.1e}, "
            "largest {largest_loss_difference:.1e}, final {final_loss_difference:.1e}; "
            "in the steps that the resume repeated {repeated_steps_loss_difference:.1e}"
        ).format(**result, loss=result["losses"][-1] and round(result["losses"][-1], 3))


def _format_profiles(results: list[Result]) -> Iterator[str]:
    measured = {result["name"]: result for result in results if "profile" in result}
    if not measured:
        return
    yield "Speed and peak are against transformers, best against the fastest checkpointed full-rank baseline."
    yield f"{'':39} micro  tokens/s  speed   best   GiB   peak reserved graphs captures"
    for profile_name, profile in PROFILES.items():
        keys = [f"{profile.baseline or profile_name}/{variant}" for variant in _CHECKPOINTED_BASELINES]
        speeds = [_get_row(measured[key])["tokens_per_second"] for key in keys if key in measured]
        for name in sorted(name for name in measured if name.startswith(f"{profile_name}/")):
            row, micro_batch = _get_row(measured[name]), measured[name]["profile"]["settings"]["micro_batch"]
            speed = best = peak = ""
            if baseline := measured.get(keys[0]):
                speed = f"{row['tokens_per_second'] / speeds[0]:.2f}x"
                best = f"{row['tokens_per_second'] / max(speeds):.2f}x" if len(speeds) > 1 else ""
                if baseline["profile"]["settings"]["micro_batch"] == micro_batch:
                    peak = f"{row['peak_bytes'] / _get_row(baseline)['peak_bytes']:.2f}x"
            limit = measured[name]["memory_limit"]
            yield (
                f"{name:39} {micro_batch:5} {row['tokens_per_second']:9,.0f} {speed:>6} {best:>6} "
                f"{row['peak_bytes'] / GIB:5.2f} {peak:>6} {(row['reserved_bytes'] or 0) / GIB:8.2f} "
                f"{row['graph_replay_fraction']:6.0%} {row['graph_captures']:8}"
                + (f"  within {limit / GIB:.0f} GiB" if limit else "")
            )
    masked, unmasked = (measured.get(f"crnet-1b-16x1024{suffix}/lowrank") for suffix in ("-masked", ""))
    if masked and unmasked:
        ratio = _get_row(masked)["tokens_per_second"] / _get_row(unmasked)["tokens_per_second"]
        yield (
            f"--mask-documents: {ratio:.2f}x the unmasked speed; "
            f"its slowest step takes {_get_row(masked)['slowest_step_ratio']:.2f}x the median"
        )


def _format_kernels(results: list[Result]) -> Iterator[str]:
    for result in (result for result in results if "kernels" in result):
        yield "{name}: {kernel_count} kernels take {kernel_ms:.1f} ms of a {step_ms:.1f} ms step".format(**result)
        for kernel in result["kernels"][:_KERNEL_COUNT]:
            name = re.sub(r"void |at::native::|\(anonymous namespace\)::", "", kernel["name"])
            yield f"{kernel['ms']:8.1f} ms {kernel['calls']:5} × {name[:_KERNEL_NAME_WIDTH]}"


def _format_stream_kernel(results: list[Result]) -> Iterator[str]:
    for timings in (result["timings"] for result in results if result.get("timings", {}).get("forms")):
        yield f"stream-kernel: a copy runs at {timings['copy_bytes_per_second'] / 1e12:.2f} TB/s; * is selected"
        groups: dict[str, list[Result]] = {}
        for form in timings["forms"]:
            storage = "planes" if form["planes"] else "fp32"
            groups.setdefault(f"{form['width']} {storage} {form['pass']}", []).append(form)
        for name, forms in groups.items():
            times = " ".join(f"{form['microseconds']:.0f}{'*' if form['selected'] else ''}" for form in forms)
            selected = next(form for form in forms if form["selected"])
            fraction = selected.get("fraction_of_copy_bandwidth")
            rate = f"{selected['teraflops']} TFLOP/s" if fraction is None else f"{fraction:.0%} of the copy"
            yield f"  {name:20} {rate:16} µs by form: {times}"


def format_summary(results: list[Result]) -> str:
    """Under 10,000 characters, whatever fails."""
    sections = {
        "stream": _format_stream_kernel(results),
        "kernels": _format_kernels(results),
        "profiles": _format_profiles(results),
        "train": _format_training(results),
        "tests": _format_tests(results),
        "problems": _format_problems(results),
    }
    texts = []
    for name, lines in sections.items():
        text, limit = "\n".join(lines), _MAX_SECTION_CHARACTERS[name]
        texts.append(text if len(text) <= limit else f"{text[:limit]} [truncated]")
    counts = Counter(result["status"] for result in results)
    totals = ", ".join(f"{count} {status}" for status, count in counts.items())
    seconds = max((result["end_seconds"] for result in results), default=0)
    return "\n\n".join([*filter(None, texts), f"{totals}, in {seconds:.0f} s"])
