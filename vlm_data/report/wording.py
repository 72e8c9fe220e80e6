"""A check's findings in words, for the terminal and the page alike."""

from vlm_data.report.check import CheckReport
from vlm_data.visible import counted


def findings(report: CheckReport) -> dict[str, list[str]]:
    """By topic: a sentence, and then any examples."""
    if report.bad == report.records:
        return {}
    fitting, duplicates, epoch = report.fitting, report.duplicates, report.epoch
    found = {
        "Tokens": [f"{report.tokens:,}, of which {report.supervised:,} ({report.supervised_share:.1%}) are supervised."]
    }

    done = {"have media shrunk": fitting.shrunk, "lose their last turns": fitting.shortened}
    done |= {"have their text cut": fitting.truncated, "cannot be fitted": report.faults.counts.get("too long", 0)}
    words = ", ".join(f"{count:,} {what}" for what, count in done.items() if count) or "every sample fits as it is"
    found["Length"] = [f"At {report.max_length:,} tokens, {words}." if report.max_length else "There is no limit."]
    if fitting.examples:
        found["Length"][0] += (
            f" Fitting drops {fitting.vision_tokens_lost:,} vision and {fitting.text_tokens_lost:,} text tokens, "
            f"{fitting.supervised_lost:,} of them supervised."
        )
        found["Length"] += fitting.examples

    if duplicates is not None:
        found["Duplicates"] = [
            f"Repeats of an earlier sample: {duplicates.repeats:,}." if duplicates.repeats else "None."
        ]
        for group in duplicates.most_repeated:
            more = ", ..." * (group.times > len(group.first))
            found["Duplicates"].append(f"{group.times:,} times: {', '.join(group.first)}{more}")

    if report.sources:
        found["Sources"] = ["In an epoch:", *(f"{name}: {share}" for name, share in report.sources.items())]
    if epoch is not None:
        batches = f"rows of {epoch.max_tokens:,} tokens" if epoch.max_tokens else f"batches of {epoch.batch_size:,}"
        ranks = f"on {epoch.world_size:,} ranks, which are busy {epoch.balance:.1%} of the time"
        ranks = ranks if epoch.world_size > 1 else "on one rank"
        found["Epoch"] = [f"{counted(epoch.steps, 'step')} with {batches}, {epoch.fill:.1%} full, {ranks}."]
    elif report._plan is None:
        found["Epoch"] = ["There is none, since a source has no good record."]
    return found
