"""The record types of the event log, runs.jsonl.

The field names of `Note`, `HistoryEntry`, `Verdict` and `Criterion` are stored JSON keys and CSV
column names, so renaming one changes the storage format.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from rocflow.records import Estimate

if TYPE_CHECKING:
    from rocflow.store.version import Version

ModelKey = tuple[str, str]  # dataset, model
VersionKey = tuple[str, str, str]  # dataset, model, version id


def format_changed_inputs(names_by_group: Mapping[str, Iterable[str]]) -> str:
    """Format the names of changed version inputs, as in "model (file); settings (threshold)".

    `names_by_group` maps each section of `VersionInputs`, such as `model`, to the names of the
    changed inputs in that section. The text is stored as `HistoryEntry.changed`, and
    `HistoryEntry.has_model_change` parses it.
    """
    return "; ".join(f"{group} ({', '.join(names)})" for group, names in names_by_group.items())


def format_against_rule(against: str) -> str:
    """Return the text "against best" or "against baseline" for a gate's `against` value.

    The stored `Verdict.rule` starts with this text, and `Verdict.is_against_best` parses it.
    """
    return f"against {against}"


@dataclass(frozen=True)
class ModelResult:
    """The result of evaluating one model on one dataset: a stored version, or an error message."""

    dataset: str
    model: str
    version: Version | None  # None if the evaluation failed
    error: str | None = None
    series: str | None = None  # the file pattern, grid or logged model that it is a member of
    is_grid: bool = False  # whether `series` is a parameter grid
    meta: Mapping[str, Any] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)
    is_logged: bool = False  # stored by `rocflow.log` rather than by the workflow
    is_superseded: bool = False  # a logged step whose training was restarted at an earlier step

    @property
    def model_key(self) -> ModelKey:
        """The dataset name and the model name."""
        return self.dataset, self.model


@dataclass(frozen=True)
class Note:
    """A free-text comment that `rocflow note` attached to a version."""

    time: str  # ISO 8601, UTC
    dataset: str
    model: str
    version: str
    text: str


@dataclass(frozen=True)
class HistoryEntry:
    """An update of a model's `latest` link, with the metadata and notes of the new version."""

    time: str  # ISO 8601, UTC
    dataset: str
    model: str
    version: str
    changed: str  # such as "first version" or "model (file); settings (threshold)"
    headline: dict[str, Estimate]  # by metric name
    series: str | None = None
    step: int | float | None = None
    meta: Mapping[str, Any] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    is_upgrade: bool = False  # only rocflow changed, and it now writes another storage format

    @property
    def key(self) -> VersionKey:
        """The dataset, model and version id, which identify the version."""
        return self.dataset, self.model, self.version

    @property
    def has_model_change(self) -> bool:
        """Whether an input of the model itself, such as its file, changed in this version.

        This is parsed from the text in `changed`, which `format_changed_inputs` wrote, because the
        log stores the changes in no other form.
        """
        return "model (" in self.changed


class VersionReference(NamedTuple):
    """The version that a gate compared with, which is on the same dataset as the gated one."""

    model: str
    version: str


@dataclass(frozen=True)
class Verdict:
    """The result of evaluating one gate for one model."""

    dataset: str
    model: str
    metric: str
    rule: str  # the gate's condition as text, such as "at_least 0.9"
    estimate: Estimate  # the metric, or for an `against` gate the difference from the reference
    verdict: Literal["pass", "fail", "inconclusive", "skipped"]
    stops: bool  # whether it makes the run fail
    reason: str  # the explanation that is shown to the user, in complete sentences
    against: VersionReference | None = None
    version: str | None = None  # the id of the gated version; None if the model failed
    gate_key: str | None = None  # a digest of the gate's condition; None before format 3

    @property
    def is_against_best(self) -> bool:
        """Whether the gate has `against: best`."""
        return self.rule.startswith(format_against_rule("best"))

    @property
    def is_overridden_by_accept(self) -> bool:
        """Whether `rocflow accept` keeps this verdict from stopping the run.

        True if the gate has `against: best` and compared the model with a reference version. False
        for any other gate, and for a gate that could not be evaluated.
        """
        return self.is_against_best and self.against is not None

    @property
    def description(self) -> str:
        """One line of text with the gate's metric and condition, the verdict and the reason.

        The line ends with the name of the reference version if the gate compared the model with
        one.
        """
        description = f"gate {self.metric} {self.rule}: {self.verdict}. {self.reason}"
        if self.against:
            description += f" The other version is {'@'.join(self.against)}."
        return description


@dataclass(frozen=True)
class Criterion:
    """A metric, with its direction and scope, by which models are ranked or gated.

    The log records each criterion so that `rocflow prune` can keep the best version by it.
    """

    metric: str
    better: str | None = "higher"  # "higher", "lower", or None if the metric has no direction
    average: str | None = None
    class_: str | None = None
    slice: str | None = None
