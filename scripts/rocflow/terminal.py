"""Plain-text formatting of results for the terminal: aligned tables and the summary of a run."""

import math
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len

from rocflow.analysis.leaderboard import Leaderboard, LeaderboardEntry, build_leaderboards
from rocflow.analysis.part_counts import PartCounts
from rocflow.analysis.run_summary import RunSummary
from rocflow.console import format_names
from rocflow.records import Estimate
from rocflow.store.log_records import Verdict
from rocflow.store.manifest import Manifest

# Rows beyond these limits are only in the summary files and the HTML report.
_MAX_MODEL_ROWS = 50
_MAX_PAIR_ROWS = 10
_MAX_GROUP_ITEMS = 3  # findings listed per check, and models listed per verdict


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format `header` and `rows` as an indented table of left-aligned columns."""
    lines = [[cell.replace("\n", " ") for cell in line] for line in (header, *rows)]
    widths = [
        max(cell_len(line[column_index]) for line in lines) for column_index in range(len(header))
    ]
    padded_lines = (
        [cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        for line in lines
    )
    return "\n".join("  " + "  ".join(line).rstrip() for line in padded_lines)


def truncate_middle(text: str, max_length: int) -> str:
    """Shorten `text` to at most `max_length` characters by replacing its middle with "...".

    A `text` that is already short enough is returned unchanged.
    """
    if len(text) <= max_length:
        return text
    end_length = (max_length - 3) // 2
    return f"{text[:end_length]}...{text[-end_length:]}"


def format_number(value: float, format_spec: str = ".3f") -> str:
    """Format `value` with `format_spec`, or as "-" if it is NaN."""
    return "-" if math.isnan(value) else format(value, format_spec)


def format_estimate(estimate: Estimate, format_spec: str = ".3f") -> str:
    """Format `estimate` as "value [low, high]", using `format_spec` for each number.

    If the lower confidence bound is NaN, only the value is formatted. A NaN value gives "-".
    """
    value = format_number(estimate.value, format_spec)
    if math.isnan(estimate.low):
        return value
    low = format_number(estimate.low, format_spec)
    high = format_number(estimate.high, format_spec)
    return f"{value} [{low}, {high}]"


def format_p_value(p_value: float) -> str:
    """Format `p_value` with three decimals, as "<0.001" below 0.001, or as "-" if it is NaN."""
    return "<0.001" if p_value < 0.001 else format_number(p_value)


def format_part_counts(manifest: Manifest) -> str:
    """Format the numbers of folds, repeats and seeds in `manifest`, as in "5 folds x 3 seeds".

    Counts of 1 are omitted, so a version with a single part gives "".
    """
    counts = PartCounts.from_manifest(manifest).get_counts_by_noun()
    return " x ".join(f"{count} {noun}s" for noun, count in counts.items() if count > 1)


def format_choice(manifest: Manifest) -> str:
    """Describe the series member and thresholds that were selected on another dataset.

    That dataset is the one that the config key `choose_on` names. An example is "net-12 and its
    thresholds chosen on val". Returns "" if `manifest` records neither a selected member nor
    selected thresholds.
    """
    chosen = manifest.chosen or {}
    choices = []
    if chosen.get("member"):
        choices.append(chosen["member"])
    if chosen.get("thresholds"):
        choices.append("thresholds")
    if not choices:
        return ""
    return f"{' and its '.join(choices)} chosen on {chosen['on']}"


def format_run_summary(summary: RunSummary) -> str:
    """Format `summary` as the text that is printed at the end of a run.

    For each dataset, the text has the model ranking, the paired tests, the conclusion on which
    model is best, and the findings. If any gate was evaluated, a table of verdicts follows.
    """
    sections = [
        section
        for leaderboard in build_leaderboards(summary)
        for section in _iter_dataset_sections(leaderboard)
    ]
    if summary.verdicts:
        sections.append(_format_gate_table(summary.verdicts))
    return "\n\n".join(sections)


def format_gate_warnings(summary: RunSummary) -> list[str]:
    """Return warning lines for the inconclusive or skipped verdicts that did not stop the run.

    For each gate, the first `_MAX_GROUP_ITEMS` inconclusive verdicts and the first skipped verdict
    each get a line with the reason. The gate's remaining inconclusive verdicts share one further
    line, and so do its remaining skipped verdicts.
    """
    verdict_groups: dict[tuple[str, str, str], list[Verdict]] = {}
    for verdict in summary.verdicts:
        if verdict.verdict in ("inconclusive", "skipped") and not verdict.stops:
            key = (verdict.metric, verdict.rule, verdict.verdict)
            verdict_groups.setdefault(key, []).append(verdict)
    warnings = []
    for (metric, rule, status), verdicts in verdict_groups.items():
        # The reasons of skipped verdicts contain no numbers, so one of them is enough.
        detailed_count = 1 if status == "skipped" else _MAX_GROUP_ITEMS
        for verdict in verdicts[:detailed_count]:
            warnings.append(f"warning: {_format_model_key(verdict)}: {verdict.description}")
        if models := [_format_model_key(verdict) for verdict in verdicts[detailed_count:]]:
            warnings.append(
                f"warning: {format_names(models)}: gate {metric} {rule}: the verdict is also"
                f" {status} for the listed models."
            )
    return warnings


def _format_model_key(verdict: Verdict) -> str:
    return f"{verdict.dataset}/{verdict.model}"


def _format_gate_table(verdicts: Sequence[Verdict]) -> str:
    """Format `verdicts` as a table, with a row for each combination of gate and verdict.

    Each row names the models that got that verdict. If there are more than `_MAX_GROUP_ITEMS` such
    models, the row gives only their number.
    """
    models_by_row: dict[tuple[str, str], list[str]] = {}
    for verdict in verdicts:
        gate = f"{verdict.metric} {verdict.rule}"
        models_by_row.setdefault((gate, verdict.verdict), []).append(_format_model_key(verdict))
    rows = []
    for (gate, status), models in models_by_row.items():
        if len(models) <= _MAX_GROUP_ITEMS:
            rows.append((gate, status, format_names(models)))
        else:
            rows.append((gate, status, f"{len(models):,} models"))
    return "Gates\n" + format_table(("gate", "verdict", "for"), rows)


def _iter_dataset_sections(leaderboard: Leaderboard) -> Iterator[str]:
    """Yield the blocks of terminal text that summarise the dataset of `leaderboard`.

    The first block has the title and the ranking table. The following are added if they exist: the
    paired tests, the members and thresholds selected with the config key `choose_on`, the
    conclusion on which model is best, and the findings.
    """
    yield f"{_format_dataset_title(leaderboard)}\n{_format_ranking_table(leaderboard)}"
    if leaderboard.pairs:
        yield _format_comparison_table(leaderboard)
    if sentences := [*_format_choices(leaderboard), *_format_conclusion(leaderboard)]:
        yield "\n".join(f"  {sentence}" for sentence in sentences)
    yield from _iter_finding_lines(leaderboard)


def _format_dataset_title(leaderboard: Leaderboard) -> str:
    """Format the title line for the dataset of `leaderboard`.

    The line has the dataset's name, the row count, and any group count. It ends with the positive
    class or, if there is no positive class, with the number of classes. The counts come from the
    model with the most rows. If no model was evaluated, only the dataset's name is returned.
    """
    if not leaderboard.entries:
        return leaderboard.dataset
    manifest = max(
        (entry.manifest for entry in leaderboard.entries), key=lambda candidate: candidate.rows
    )
    details = [f"{manifest.rows:,} {'weighted rows' if manifest.is_weighted else 'rows'}"]
    if manifest.groups:
        details[0] += f" in {manifest.groups:,} groups"
    if manifest.layout.positive_name is None:
        details.append(f"macro average of {len(manifest.layout.classes)} classes")
    else:
        count_text = "" if manifest.positives is None else f" ({manifest.positives:,} rows)"
        details.append(f"positive class {manifest.layout.positive_name}{count_text}")
    return f"{leaderboard.dataset}: {', '.join(details)}"


def _select_displayed_entries(leaderboard: Leaderboard) -> list[LeaderboardEntry]:
    """Return at most `_MAX_MODEL_ROWS` entries of `leaderboard` to print, in rank order.

    If `leaderboard` has more than `_MAX_MODEL_ROWS` entries, each series that was logged with
    `rocflow.log` is reduced to its top-ranked member before the list is truncated.
    """
    if len(leaderboard.entries) <= _MAX_MODEL_ROWS:
        return list(leaderboard.entries)
    best_entries: dict[tuple[str, str], LeaderboardEntry] = {}
    for entry in leaderboard.entries:
        result = entry.model_result
        if result.is_logged and result.series:
            best_entries.setdefault(("series", result.series), entry)
        else:
            best_entries.setdefault(("model", entry.model), entry)
    return list(best_entries.values())[:_MAX_MODEL_ROWS]


def _format_ranking_table(leaderboard: Leaderboard) -> str:
    """Format the models of `leaderboard` as a table of their version ids and headline metrics.

    Optional columns are added when they apply. For example, the standard deviation is shown if a
    model has several parts, and the row count is shown if the models' row counts differ. Failed
    models come last. If `_select_displayed_entries` omitted any models, a final line counts them.
    """
    entries = _select_displayed_entries(leaderboard)
    manifests = [entry.manifest for entry in entries]
    columns = {
        "model": [entry.model for entry in entries],
        "version": [manifest.version for manifest in manifests],
        f"{leaderboard.label} [{100 * leaderboard.confidence:g}%]": [
            format_estimate(entry.estimate) for entry in entries
        ],
    }
    if any(len(manifest.parts) > 1 for manifest in manifests):
        columns["sd"] = [format_number(entry.sd) for entry in entries]
        columns["parts"] = [str(len(manifest.parts)) for manifest in manifests]
    if len({manifest.rows for manifest in manifests}) > 1:
        columns["rows"] = [f"{manifest.rows:,}" for manifest in manifests]
    if len({manifest.layout.positive_name for manifest in manifests}) > 1:  # logged models
        columns["positive"] = [manifest.layout.positive_name or "-" for manifest in manifests]
    if leaderboard.has_leak:
        columns["AUC on unseen rows"] = [
            format_estimate(manifest.unseen) if manifest.unseen else "-" for manifest in manifests
        ]
    for metric in leaderboard.columns[1:]:
        heading = "AP" if metric.name == "average_precision" else metric.label
        columns[heading] = [
            format_number(entry.version.get_headline_estimate(metric.name).value)
            for entry in entries
        ]
    candidate_flags = [
        entry.selection.could_be_best if entry.selection else None for entry in entries
    ]
    if any(candidate_flags):
        columns["could be best"] = [
            {True: "yes", False: "no", None: "-"}[flag] for flag in candidate_flags
        ]
    rows = list(zip(*columns.values(), strict=True))
    rows += [
        (result.model, "failed", *[""] * (len(columns) - 2)) for result in leaderboard.failures
    ]
    text = format_table(list(columns), rows)
    if omitted_count := len(leaderboard.entries) - len(entries):
        text += f"\n  and {omitted_count:,} more in summary.csv"
    return text


def _format_comparison_table(leaderboard: Leaderboard) -> str:
    """Format a table of the differences in the ranking metric between pairs of models.

    The table has the first `_MAX_PAIR_ROWS` pairs of `leaderboard`, with confidence intervals and
    Holm-adjusted p-values. If there are more pairs, a final line counts the omitted pairs.
    """
    comparisons = [
        pair[leaderboard.metric.name]
        for pair in leaderboard.pairs.values()
        if leaderboard.metric.name in pair
    ]
    rows = [
        (
            f"{comparison.model} - {comparison.against}",
            format_estimate(comparison.difference, "+.4f"),
            format_p_value(comparison.p_adjusted),
        )
        for comparison in comparisons[:_MAX_PAIR_ROWS]
    ]
    header = (
        "paired difference",
        f"{leaderboard.label} [{100 * leaderboard.confidence:g}%]",
        "p (Holm)",
    )
    text = format_table(header, rows)
    if omitted_count := len(comparisons) - len(rows):
        text += f"\n  and {omitted_count:,} more in comparison.csv"
    return text


def _format_choices(leaderboard: Leaderboard) -> list[str]:
    """Return a sentence for each distinct, non-empty `format_choice` text on `leaderboard`.

    An example is "net: net-12 chosen on val.". The names before the colon are the models for which
    that series member or those thresholds were selected.
    """
    models_by_choice: dict[str, list[str]] = {}
    for entry in leaderboard.entries:
        if choice := format_choice(entry.manifest):
            models_by_choice.setdefault(choice, []).append(entry.model)
    return [f"{format_names(models)}: {choice}." for choice, models in models_by_choice.items()]


def _format_conclusion(leaderboard: Leaderboard) -> list[str]:
    """Return the sentences of `leaderboard.conclusion` as plain text.

    The sentences on which model is best are included only if there are at least two models. Any
    caveats are always included, and come last.
    """
    conclusion = leaderboard.conclusion
    sentences = []
    if len(leaderboard.entries) > 1:
        sentences += [(*conclusion.verdict, " ", *conclusion.evidence), conclusion.selection]
    sentences += conclusion.caveats
    return ["".join(sentence) for sentence in sentences if sentence]


def _iter_finding_lines(leaderboard: Leaderboard) -> Iterator[str]:
    """Yield a line with the check id, the affected models and the message of each finding.

    Only the first `_MAX_GROUP_ITEMS` findings of a check get a line. Its other findings share one
    line, which names their models and refers to the HTML report.
    """
    findings_by_check: dict[str, list[tuple[str, list[str]]]] = {}
    for finding, models in leaderboard.findings.items():
        findings_by_check.setdefault(finding.check, []).append((finding.message, models))
    for check, findings in findings_by_check.items():
        for message, models in findings[:_MAX_GROUP_ITEMS]:
            yield f"  {check} ({format_names(models)}): {message}"
        if other_models := [model for _, models in findings[_MAX_GROUP_ITEMS:] for model in models]:
            yield f"  {check} ({format_names(list(dict.fromkeys(other_models)))}): see the report."
