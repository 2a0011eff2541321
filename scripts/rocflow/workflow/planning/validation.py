"""Validates the expanded config and each model before any job runs or any result changes."""

import importlib.util
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from unicodedata import normalize

from rocflow.config.field_types import MAX_MODELS
from rocflow.config.references import format_suggestion
from rocflow.config.schema import Config
from rocflow.data.loaded_dataset import LoadedDataset
from rocflow.data.model_scores import check_model
from rocflow.errors import InputError, combine_messages
from rocflow.models import registry
from rocflow.store.repository import RESERVED_NAMES
from rocflow.workflow.planning.series import Member
from rocflow.workflow.planning.specs import EvaluationSpec


class ErrorCollector:
    """Collects the messages of input errors, so that they can be reported together."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def capture_error(self) -> Iterator[None]:
        """Suppress an InputError from the block, and add its message to `messages`."""
        try:
            yield
        except InputError as error:
            self.messages.append(str(error))

    def raise_if_any(self) -> None:
        """Raise one InputError that combines all entries of `messages`, if there are any."""
        if self.messages:
            raise InputError(combine_messages(self.messages))


def iter_config_errors(config: Config, members: Sequence[Member]) -> Iterator[str]:
    """Yield a message for each error in `config` that is detectable once its models are expanded.

    `members` are all expanded models and series members. The errors are:

    - There are more than `MAX_MODELS` members.
    - The name of a dataset or member is reserved, or gives the same directory as a second name.
    - `evaluation.baseline` is not the name of a member.
    - A gate applies to no member.
    - `tracking.mlflow` is set, but MLflow is not installed.
    """
    member_names = [member.name for member in members]
    if len(member_names) > MAX_MODELS:
        yield (
            f"the config expands to {len(member_names):,} models, over the limit of"
            f" {MAX_MODELS:,}.\nUnder `models`, use file patterns that match fewer files, or list"
            " fewer values under `grid`."
        )
    yield from _iter_name_collisions("datasets", list(config.datasets))
    yield from _iter_name_collisions("models", member_names)
    baseline = config.evaluation.baseline
    if baseline and baseline not in member_names:
        suggestion = format_suggestion(baseline, member_names)
        yield (
            f'evaluation.baseline: "{baseline}" is not the name of a single model{suggestion}.\n'
            "Set evaluation.baseline to the name of one model, or of one member of a series."
        )
    yield from _iter_gate_errors(config, members)
    if config.tracking.mlflow and not importlib.util.find_spec("mlflow"):
        yield (
            "tracking.mlflow is set, but MLflow is not installed.\n"
            'Install rocflow with its extra: pip install ".[mlflow]"'
        )


def _iter_name_collisions(section: str, names: Sequence[str]) -> Iterator[str]:
    """Yield an error message for each of `names` that cannot be the name of a results directory.

    A name is rejected if it equals any other entry of `names` or an entry of `RESERVED_NAMES`,
    ignoring letter case and Unicode normalisation. `section` is "datasets" or "models", and starts
    each message.
    """
    # Results get copied to file systems that ignore case and Unicode normalisation.
    directory_names = [normalize("NFC", name).casefold() for name in names]
    counts = Counter(directory_names)
    for index, (name, directory_name) in enumerate(zip(names, directory_names, strict=True)):
        if directory_name in RESERVED_NAMES:
            yield (
                f'{section}: the name "{name}" is reserved, because rocflow writes a result file'
                f" called {directory_name}.\nUse a different name under `{section}`."
            )
        elif counts[directory_name] > 1:
            other_name = next(
                names[other_index]
                for other_index, other_directory_name in enumerate(directory_names)
                if other_directory_name == directory_name and other_index != index
            )
            yield (
                f'{section}: "{name}" would share its results directory with "{other_name}",'
                " because some file systems ignore letter case and Unicode normalisation.\n"
                f"Rename one of the two under `{section}`."
            )


def _iter_gate_errors(config: Config, members: Sequence[Member]) -> Iterator[str]:
    """Yield an error for each gate of `config` that applies to none of `members`."""
    for index, gate in enumerate(config.gates):
        gated_members = [
            member for member in members if gate.model in (None, member.name, member.series)
        ]
        dataset_names: set[str] = set()
        for member in gated_members:
            dataset_names.update(member.model.datasets or config.datasets)
        if not gated_members:
            suggestion = format_suggestion(str(gate.model), [member.name for member in members])
            yield (
                f'gates.{index}.model: there is no model "{gate.model}"{suggestion}.\n'
                f"Set gates.{index}.model to the name of a model, a series or a series member."
            )
        elif gate.dataset and gate.dataset not in dataset_names:
            yield (
                f'gates.{index}.dataset is "{gate.dataset}", but the gate\'s models are evaluated'
                f" only on {', '.join(sorted(dataset_names))}.\n"
                "Change the gate's `dataset` or `model`, or the model's `datasets`."
            )


def validate_spec(spec: EvaluationSpec, data: LoadedDataset) -> None:
    """Raise InputError if the model in `spec` is misconfigured or is incompatible with `data`.

    `data` is the dataset on which the model will be evaluated. The model is not run.
    """
    if spec.ensemble:
        check_model(spec.name, spec.member.model, data)
    # Validate each model once, or once for each fold if its file depends on the fold.
    distinct_parts = {}
    for part in spec.parts:
        fold_id = part.fold_id if part.is_per_fold_file else None
        distinct_parts[repr(part.model), fold_id] = part
    for (_, fold_id), part in distinct_parts.items():
        if not part.model.scores:
            runs_in_this_environment = part.dependencies.conda_environment is None
            registry.validate_model(spec.name, part.model, runs_in_this_environment)
        check_model(spec.name, part.model, data, spec.choice is not None, fold_id)
