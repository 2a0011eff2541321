"""Ranks the models of each dataset, and describes how far the paired tests support the ranking."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from rocflow.analysis.ranking import sort_best_first
from rocflow.analysis.run_summary import Comparison, RunSummary
from rocflow.formatting import build_list_fragments
from rocflow.records import Estimate, Finding
from rocflow.stats.settings import HEADLINE_METRICS
from rocflow.stats.tables import ID_COLUMNS
from rocflow.store.log_records import ModelResult, Verdict
from rocflow.store.manifest import Manifest
from rocflow.store.version import Version

if TYPE_CHECKING:
    from rocflow.stats.comparison import SelectionResult
    from rocflow.stats.metrics import Metric

_VERDICTS_BY_SEVERITY = ("fail", "inconclusive", "skipped", "pass")
_MAX_LISTED_NAMES = 3
_MAX_LISTED_CANDIDATES = 10


class ModelName(str):
    """A fragment of a `Sentence` that is a model's name, which the HTML report highlights."""


Sentence = tuple[str, ...]  # text fragments, to be concatenated without a separator


@dataclass(frozen=True)
class LeaderboardEntry:
    """A successfully evaluated model in a leaderboard."""

    model_result: ModelResult
    version: Version
    metric: str  # the name of the ranking metric
    estimate: Estimate  # of the ranking metric
    verdicts: tuple[Verdict, ...]
    selection: SelectionResult | None  # None unless it was ranked against others on the same rows

    @property
    def model(self) -> str:
        """The model's name."""
        return self.model_result.model

    @property
    def manifest(self) -> Manifest:
        """The manifest of the model's version."""
        return self.version.manifest

    def is_compared_with(self, other: LeaderboardEntry) -> bool:
        """Return whether a paired test was run between this model and `other`."""
        return self.selection is not None and other.version.name in self.selection.compared_with

    def is_beaten_by(self, other: LeaderboardEntry) -> bool:
        """Return whether a paired test shows that `other` is better than this model."""
        return self.selection is not None and other.version.name in self.selection.beaten_by

    @property
    def is_ruled_out(self) -> bool:
        """Whether a paired test shows that some other model is better."""
        return self.selection is not None and self.selection.could_be_best is False

    @cached_property
    def sd(self) -> float:
        """The standard deviation of the ranking metric over the version's folds and seeds.

        The value is NaN if the version has only one part, or if no standard deviation is stored.
        """
        if len(self.manifest.parts) == 1:
            return math.nan
        metrics_table = self.version.load_table("metrics")
        metric_ids = zip(*(metrics_table[column] for column in ID_COLUMNS), strict=True)
        sd_by_id = dict(zip(metric_ids, metrics_table["sd"].tolist(), strict=True))
        return float(sd_by_id.get(self.version.get_headline_id(self.metric), math.nan))


@dataclass(frozen=True)
class Conclusion:
    """The text that states which model is best, the evidence for that, and the caveats."""

    verdict: Sentence
    evidence: Sentence = ()
    caveats: tuple[Sentence, ...] = ()
    selection: Sentence = ()  # which models could be best, and the selection-adjusted limit


@dataclass(frozen=True)
class Leaderboard:
    """The ranked models of one dataset, with their paired comparisons and gate verdicts."""

    dataset: str
    columns: tuple[Metric, ...]  # the ranking metric, then the other headline metrics
    entries: tuple[LeaderboardEntry, ...]  # best first, and those with an undefined value last
    failures: tuple[ModelResult, ...]
    # By (model, against), then by metric name. The pairs of the highest-ranked models come first.
    pairs: dict[tuple[str, str], dict[str, Comparison]]
    verdicts: tuple[Verdict, ...]  # of failed models too; stopping ones first, and passes last
    confidence: float
    baseline: str | None  # the baseline model's name, if it was evaluated on this dataset

    @property
    def metric(self) -> Metric:
        """The definition of the metric by which the models are ranked."""
        return self.columns[0]

    @property
    def label(self) -> str:
        """The display name of the ranking metric."""
        return self.metric.label

    @property
    def positive(self) -> str | None:
        """The name of the positive class, or None if the headline is an average over classes."""
        return self.entries[0].manifest.layout.positive_name

    @property
    def has_leak(self) -> bool:
        """Whether some model's validation rows, or their groups, were also used in training."""
        return any(entry.manifest.unseen for entry in self.entries)

    @property
    def ranked_entries(self) -> list[LeaderboardEntry]:
        """The entries whose ranking metric is defined, best first."""
        return [entry for entry in self.entries if not math.isnan(entry.estimate.value)]

    @property
    def candidate_models(self) -> list[str]:
        """The names of the models that could be the best, in rank order.

        A model is included if it has a value for the ranking metric, and no paired test shows that
        any other model is better. A model that was not tested is therefore included.
        """
        return [entry.model for entry in self.ranked_entries if not entry.is_ruled_out]

    def is_significant(self, comparison: Comparison) -> bool:
        """Return whether the Holm-adjusted p-value of `comparison` is below 1 - `confidence`."""
        return comparison.p_adjusted < 1 - self.confidence

    @cached_property
    def findings(self) -> dict[Finding, list[str]]:
        """A mapping from each distinct finding to the names of the models that have it."""
        models_by_finding: dict[Finding, list[str]] = {}
        for entry in self.entries:
            for finding in entry.manifest.findings:
                models_by_finding.setdefault(finding, []).append(entry.model)
        return models_by_finding

    @cached_property
    def conclusion(self) -> Conclusion:
        """The sentences that summarise this leaderboard, for the terminal and the report."""
        if not self.entries:
            return Conclusion(("No model was evaluated.",))
        ranked_entries = self.ranked_entries
        if not ranked_entries:
            cause = f"No model has a value for {self.label}."
            if self.metric.name == "roc_auc":
                cause += " It needs both positive and negative rows."
            return Conclusion(("The models cannot be ranked.",), (cause,))
        leader = ranked_entries[0]
        standings = _classify_against_leader(ranked_entries)
        verdict, evidence = _describe_leader(self, leader, standings)
        is_declared_best = standings.is_leader_best and not self.has_leak
        selection = _describe_selection(self, ranked_entries, is_declared_best)
        return Conclusion(verdict, evidence, tuple(_iter_caveats(self, leader)), selection)


@dataclass
class _Standings:
    """The names of the other models, grouped by their paired test against the top-ranked model."""

    worse: list[str] = field(default_factory=list)
    better: list[str] = field(default_factory=list)  # possible if their rows differ
    tied: list[str] = field(default_factory=list)  # not significantly different
    untested: list[str] = field(default_factory=list)
    worse_than_another: list[str] = field(default_factory=list)  # ruled out by a third model

    @property
    def is_leader_best(self) -> bool:
        """Whether the paired tests show that the top-ranked model is the best.

        True if there is at least one other model, and every other model is in `worse` or
        `worse_than_another`.
        """
        if self.tied or self.better or self.untested:
            return False
        return bool(self.worse or self.worse_than_another)


def build_leaderboards(summary: RunSummary) -> list[Leaderboard]:
    """Return one `Leaderboard` for each dataset in `summary`.

    The datasets are in order of first appearance in `summary.model_results`.
    """
    datasets = dict.fromkeys(result.dataset for result in summary.model_results)
    return [_build_leaderboard(summary, dataset) for dataset in datasets]


def _build_leaderboard(summary: RunSummary, dataset: str) -> Leaderboard:
    """Return the leaderboard of `dataset`, with its models sorted by `summary.rank_by`."""
    metric_names = dict.fromkeys([summary.rank_by, *HEADLINE_METRICS])
    columns = tuple(summary.metrics[name] for name in metric_names)
    model_results = [result for result in summary.model_results if result.dataset == dataset]
    verdicts = [verdict for verdict in summary.verdicts if verdict.dataset == dataset]
    verdicts.sort(
        key=lambda verdict: (not verdict.stops, _VERDICTS_BY_SEVERITY.index(verdict.verdict))
    )
    entries = [
        LeaderboardEntry(
            model_result=result,
            version=result.version,
            metric=summary.rank_by,
            estimate=result.version.get_headline_estimate(summary.rank_by),
            verdicts=tuple(verdict for verdict in verdicts if verdict.model == result.model),
            selection=summary.selection.get(result.model_key),
        )
        for result in model_results
        if result.version
    ]
    entries = sort_best_first(entries, lambda entry: entry.estimate.value, columns[0].better)

    ranks = {entry.model: rank for rank, entry in enumerate(entries)}
    comparisons = [row for row in summary.comparisons if row.dataset == dataset]
    comparisons.sort(key=lambda row: sorted((ranks[row.model], ranks[row.against])))
    pairs: dict[tuple[str, str], dict[str, Comparison]] = {}
    for comparison in comparisons:
        pairs.setdefault((comparison.model, comparison.against), {})[comparison.metric] = comparison
    return Leaderboard(
        dataset=dataset,
        columns=columns,
        entries=tuple(entries),
        failures=tuple(result for result in model_results if not result.version),
        pairs=pairs,
        verdicts=tuple(verdicts),
        confidence=summary.confidence,
        baseline=summary.baseline if summary.baseline in ranks else None,
    )


def format_model_names(models: Sequence[str], max_count: int = _MAX_LISTED_NAMES) -> Sentence:
    """Return text fragments that list `models`, as in "a, b and c" or "a, b, c and 4 more".

    At most `max_count` models are named. Each name is a separate fragment of type `ModelName`, so
    that the HTML report can highlight it.
    """
    names = [ModelName(model) for model in models]
    return tuple(build_list_fragments(names, max_count, last_separator=" and "))


def _format_estimate(estimate: Estimate) -> str:
    if math.isnan(estimate.low):
        return f"{estimate.value:.3f}"
    return f"{estimate.value:.3f} ({estimate.low:.3f} to {estimate.high:.3f})"


def _classify_against_leader(ranked_entries: Sequence[LeaderboardEntry]) -> _Standings:
    """Group the names of the other models by how they compare with the top-ranked model.

    `ranked_entries` must be sorted best first. Each later model is put in one list of the result,
    according to whether the paired tests show that it is worse than the first model, better, worse
    than a third model or not significantly different, or no test was run.
    """
    leader, *other_entries = ranked_entries
    standings = _Standings()
    for entry in other_entries:
        if entry.is_beaten_by(leader):
            standings.worse.append(entry.model)
        elif leader.is_beaten_by(entry):
            standings.better.append(entry.model)
        elif not entry.is_compared_with(leader):
            standings.untested.append(entry.model)
        elif entry.is_ruled_out:
            standings.worse_than_another.append(entry.model)
        else:
            standings.tied.append(entry.model)
    return standings


def _describe_leader(
    board: Leaderboard, leader: LeaderboardEntry, standings: _Standings
) -> tuple[Sentence, Sentence]:
    """Return a conclusion about `leader`, the top-ranked model, and the evidence for it.

    The conclusion says whether the paired tests show that `leader` is the best model of `board`.
    The evidence gives the leader's value of the ranking metric. The evidence also names the other
    models, grouped as in `standings` by the outcome of their test against `leader`.
    """
    name = ModelName(leader.model)
    label = board.label
    value = _format_estimate(leader.estimate)
    verdict: Sentence
    evidence: Sentence = (f"Its {label} is {value}.",)
    if standings.tied:
        verdict = ("No clear winner.",)
        evidence = (name, f" has the best {label}, {value}, but the paired test cannot tell it")
        evidence += (" from ", *format_model_names(standings.tied), ".")
    elif standings.better:
        verdict = ("No clear winner.",)
        evidence = (name, f" has the best {label}, {value}.")
    elif standings.untested:
        verdict = (name, f" has the best {label}, but is not shown to be best.")
    elif standings.is_leader_best:
        verdict = (name, " is best here, but the split leaks." if board.has_leak else " is best.")
    else:
        verdict = (name, f" has {label} {value}.")
        evidence = ("There is no other result to compare it with.",)

    ahead_prefix = " It is ahead of " if standings.tied else " The paired test puts it ahead of "
    for prefix, models in [
        (" On the rows that they share, it is behind ", standings.better),
        (ahead_prefix, standings.worse),
        (" Tests against other models rule out ", standings.worse_than_another),
        (" It was not tested against ", standings.untested),
    ]:
        if models:
            evidence += (prefix, *format_model_names(models), ".")
    return verdict, evidence


def _describe_selection(
    board: Leaderboard, ranked_entries: Sequence[LeaderboardEntry], is_declared_best: bool
) -> Sentence:
    """Return text that says which models could be the best according to the paired tests.

    `ranked_entries` are the entries of `board`, best first. `is_declared_best` is true if an
    earlier sentence already calls the top-ranked model the best. The models are not named in that
    case, or if no paired tests were run.

    The text ends with the top-ranked model's confidence limit, adjusted for selecting the best of
    several models, if that limit is defined. The result is an empty tuple if there is nothing to
    say.
    """
    leader = ranked_entries[0]
    candidates = board.candidate_models
    has_tests = any(entry.selection and entry.selection.compared_with for entry in ranked_entries)
    fragments = []
    if has_tests and len(candidates) == len(ranked_entries):
        fragments = ["By the paired tests, any of the models could be the best."]
    elif has_tests and candidates and not is_declared_best:
        candidate_names = format_model_names(candidates, _MAX_LISTED_CANDIDATES)
        fragments = ["By the paired tests, only ", *candidate_names, " could be the best."]
    if leader.selection and not math.isnan(leader.selection.low):
        relation = "at most" if board.metric.better == "lower" else "at least"
        compared_count = sum(entry.selection is not None for entry in ranked_entries)
        if fragments:
            fragments.append(" ")
        fragments += [
            f"Adjusted for selecting the best of {compared_count}, the {board.label} of ",
            ModelName(leader.model),
            f" is {relation} {leader.selection.low:.3f}.",
        ]
    return tuple(fragments)


def _iter_caveats(board: Leaderboard, leader: LeaderboardEntry) -> Iterator[Sentence]:
    """Yield warning sentences about `leader`, the top-ranked model of `board`.

    One warning is yielded if some of the leader's validation rows leak. Another is yielded if the
    lower confidence limit of the leader's ROC AUC is at or below the AUC of random guessing.
    """
    if leader.manifest.unseen:
        yield _describe_leak(board, leader, leader.manifest.unseen)
    auc = next(metric for metric in board.columns if metric.name == "roc_auc")
    if auc.chance is not None and leader.version.get_headline_estimate(auc.name).low <= auc.chance:
        yield (
            f"The interval of its AUC does not lie above {auc.chance:g}, so it is not shown to beat"
            " chance.",
        )


def _describe_leak(board: Leaderboard, leader: LeaderboardEntry, unseen_auc: Estimate) -> Sentence:
    """Return text that warns that some validation rows of the top-ranked model `leader` leak.

    The text gives `unseen_auc`, the leader's ROC AUC on the non-leaking rows, or says that too few
    rows remain if that AUC is NaN. If other models in `board` have a higher AUC on their
    non-leaking rows, the text also names the model with the highest AUC.
    """
    checks = {finding.check for finding in leader.manifest.findings}
    if "group-leak" in checks and "duplicate-rows" not in checks:
        leak_sentence = "Some validation groups also have training rows."
    else:
        leak_sentence = "Some validation rows, or their groups, were also in training."
    if math.isnan(unseen_auc.value):
        return (leak_sentence, " Too few are unseen to give an AUC.")
    auc_clause = f" On the unseen rows alone its AUC is {_format_estimate(unseen_auc)}"
    higher_aucs = {
        entry.model: entry.manifest.unseen.value
        for entry in board.entries
        if entry.manifest.unseen and entry.manifest.unseen.value > unseen_auc.value
    }
    if not higher_aucs:
        return (leak_sentence, auc_clause, ".")
    best_model = max(higher_aucs, key=higher_aucs.__getitem__)
    ending = f" is ahead with {higher_aucs[best_model]:.3f}."
    return (leak_sentence, auc_clause, ", and ", ModelName(best_model), ending)
