"""The reports of `check` and `bench` as text."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vlm_data.report.bench import BenchReport
from vlm_data.report.check import CheckReport
from vlm_data.report.comparison import Comparison
from vlm_data.report.figures import PERCENTILES
from vlm_data.report.runs import NOTICEABLE, Advice, Run, fastest
from vlm_data.report.wording import findings
from vlm_data.visible import counted, one_line

_RUN_COLUMNS = "Samples/s", "Tokens/s", "Peak MB", "Shared MB"


def print_check(report: CheckReport, console: Console) -> None:
    """The verdict comes last, where a long list of faults leaves it in sight."""
    for kind, count in report.faults.counts.items():
        console.print(f"{kind.capitalize()} ({count:,})", style="bold red")
        console.file.writelines(f"{fault}\n" for fault in report.faults.of_kind(kind))  # there may be millions
        console.print()
    if report.lengths:
        rows = ([name, *(f"{value:,}" for value in values.values())] for name, values in report.lengths.items())
        _table(console, ["Tokens a sample", *PERCENTILES], rows)
    if report.contents:
        rows = ([name, f"{part.samples:,}", f"{part.tokens:,}"] for name, part in report.contents.items())
        _table(console, ["Good samples with", "Samples", "Tokens"], rows)
    for topic, lines in findings(report).items():
        _topic(console, topic, *lines)
    unread = "" if report.decoded or not report.has_media else " Pixels were not read: --decode does that."
    kinds = ", ".join(f"{kind} {count:,}" for kind, count in report.faults.counts.items())
    verdict = f"{report.bad:,} bad ({kinds})" if report.bad else "none bad"
    verdict = f"{counted(report.records, 'record')}, {verdict}."
    console.print(Text.assemble("\n", (verdict, "bold red" if report.bad else "bold green"), unread), soft_wrap=True)


def print_bench(report: BenchReport, console: Console) -> None:
    rows = ([str(one.workers), *_run_cells(one), f"{one.start_seconds:.2f}"] for one in report.runs)
    _table(console, ["Workers", *_RUN_COLUMNS, "Start, s"], rows)
    whole = sum(report.stages.values())
    rows = ([name, f"{spent * 1000:,.3f}", f"{spent / whole:.0%}"] for name, spent in report.stages.items())
    _table(console, ["Stage, on one core", "ms a sample", "Share"], rows)
    if (comparison := report.comparison) and comparison.ours:
        theirs = [[f"Hugging Face, {one.workers}", *_run_cells(one)] for one in comparison.theirs]
        ours = [f"vlm_data, {comparison.ours.workers}", *_run_cells(comparison.ours)]
        _table(console, ["Pipeline, workers", *_RUN_COLUMNS], [*theirs, ours])

    batches = f"rows of {report.max_tokens:,} tokens" if report.max_tokens else f"batches of {report.batch_size:,}"
    best, hint = fastest(report.runs), " Try --max-tokens." * (report.padding > 0.2 and not report.max_tokens)
    _topic(console, "Fastest", f"{counted(best.workers, 'worker')}, with {batches} on {report.device}.")
    _topic(console, "Padding", f"{report.padding:.1%} of the places hold no token.{hint}")
    _topic(console, "Own time", f"The training process spends {report.own_seconds * 1000:,.1f} ms on each batch.")
    if report.slowest:
        slow = (f"{one.origin}: {one.seconds * 1000:,.1f} ms, mostly to {one.stage}" for one in report.slowest)
        _topic(console, "Slowest", f"Of {counted(report.timed, 'record')} timed:", *slow)
    if report.skipped:
        _topic(console, "Skipped", f"{counted(report.skipped, 'bad record')}. `vlm-data check --decode` lists all.")
    if report.repeats:
        _topic(console, "Caution", "The data is so small that records came again, from the system's cache.")
    if comparison:
        _topic(console, "Compared", *_compared(comparison))
    if report.advice:
        _topic(console, "The GPU", _advised(report.advice, report.device))


def _compared(comparison: Comparison) -> list[str]:
    if comparison.ratio is None:
        return [f"The Hugging Face processor cannot be compared: {comparison.failure}"]
    left_out = f" Left out, as bad, fitted or with own limits: {comparison.left_out:,}." * bool(comparison.left_out)
    records, ids, pixels = counted(comparison.records, "record"), comparison.same_ids, comparison.same_pixels
    return [
        f"{comparison.ratio:.1f}x the Hugging Face processor, on the same {records}.{left_out}",
        f"Of {comparison.checked} checked, {ids} have the same ids and {pixels} the same pixels.",
        *([f"It decodes video with {comparison.video_decoder}."] if comparison.video_decoder else []),
    ]


def _advised(advice: Advice, device: str) -> str:
    opening = f"At {advice.step_time:g} s a step, it would"
    if not advice.waits:
        return f"{opening} not wait. Use num_workers={advice.workers}."
    words = f"{opening} wait {advice.wait_share:.0%} of the time with num_workers={advice.workers}, the best tried."
    if advice.workers_needed:
        words += f" Loading would keep up with about {counted(advice.workers_needed, 'worker')}, each with a core."
    if advice.least_wait_share > NOTICEABLE:
        words += f" No count gets it below {advice.least_wait_share:.0%}, the training process's own time."
        words += " That includes normalising any pixels, which a Loader with a CUDA device does there." * (
            device == "cpu"
        )
    return words


def _run_cells(run: Run) -> list[str]:
    memory = (f"{size / 1e6:,.0f}" for size in (run.peak_memory, run.shared_memory))
    return [f"{run.samples_per_second:,.1f}", f"{run.tokens_per_second:,.0f}", *memory]


def _table(console: Console, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, column in enumerate(columns):
        table.add_column(column, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table, "")


def _topic(console: Console, topic: str, first: str, *rest: str) -> None:
    """Lines are not wrapped, so that an editor can open the places that they name."""
    lines = [f"\n{'':12}{one_line(line)}" for line in rest]
    console.print(Text.assemble((f"{topic:12}", "bold"), one_line(first), *lines), soft_wrap=True)
