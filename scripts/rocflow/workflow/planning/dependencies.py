"""Tracks the files, settings and libraries of models and user metrics, without reading any data."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from rocflow.bundle import BUNDLE_DIRECTORY
from rocflow.config.schema import Config, ModelConfig
from rocflow.errors import InputError
from rocflow.hashing import hash_file
from rocflow.models import registry, source_files
from rocflow.models.distributions import get_installed_versions, list_local_distributions

# The role of each file that a model or metric lists under `depends` starts with this.
DEPENDS_ROLE_PREFIX = "depends/"


@dataclass(frozen=True, kw_only=True)
class Dependencies:
    """Everything apart from the data that determines the output of one model or metric."""

    files: dict[str, Path] = field(default_factory=dict)  # by role, such as "file" or "depends/0"
    settings: dict[str, Any] = field(default_factory=dict)
    library_versions: dict[str, str] = field(default_factory=dict)
    conda_environment: Path | None = None  # set for a model under --sdm conda


class DependencyTracker:
    """Finds and memoises the dependencies of the models and user metrics of one config."""

    def __init__(self, config: Config, uses_conda: bool = False) -> None:
        self._config = config
        self._uses_conda = uses_conda
        self._model_cache: dict[str, Dependencies] = {}  # by the repr of a model's config

    def track_model(self, model_name: str, model: ModelConfig) -> Dependencies:
        """Return the files, settings, library versions and conda environment that `model` uses.

        The result is memoised, and is empty for a `scores` model or an ensemble. If a file, module
        or environment that `model` names cannot be found, raise an InputError that names
        `model_name`.
        """
        key = repr(model)
        if key not in self._model_cache:
            self._model_cache[key] = self._find_model_dependencies(model_name, model)
        return self._model_cache[key]

    def _find_model_dependencies(self, model_name: str, model: ModelConfig) -> Dependencies:
        if model.scores or model.ensemble:
            return Dependencies()
        requirements = registry.find_dependencies(model_name, model, self._config.results)
        environment = None
        if self._uses_conda:
            environment = _find_conda_environment(model_name, model)
            # The environment may not be built yet, so its pinned requirements identify it.
            library_versions = {"conda environment": hash_file(environment)}
        else:
            library_versions = get_installed_versions(requirements.libraries)
        return Dependencies(
            files=requirements.files,
            settings=requirements.settings,
            library_versions=library_versions,
            conda_environment=environment,
        )

    @cached_property
    def metrics(self) -> dict[str, Dependencies]:
        """The dependencies of each metric under `evaluation.metrics`, by its name."""
        return {
            name: self._find_metric_dependencies(name) for name in self._config.evaluation.metrics
        }

    @property
    def metric_paths(self) -> list[Path]:
        """The source files and `depends` files of all metrics under `evaluation.metrics`."""
        return [path for metric in self.metrics.values() for path in metric.files.values()]

    def _find_metric_dependencies(self, name: str) -> Dependencies:
        section = "evaluation.metrics"
        metric = self._config.evaluation.metrics[name]
        code = source_files.locate_code(f"{section}.{name}", "function", str(metric.function))
        files = dict(code.files)
        for index, entry in enumerate(metric.depends):
            role = f"{DEPENDS_ROLE_PREFIX}{index}"
            files |= source_files.expand_depends_entry(name, role, entry, section)
        module_names = {code.module} if code.module else set()
        libraries = set(source_files.find_libraries(module_names, files.values()))
        # The import scan does not see an indirect import of a locally built package.
        libraries.update(list_local_distributions())
        return Dependencies(
            files=files,
            settings={"function": code.name},
            library_versions=get_installed_versions(sorted(libraries)),
        )


def _find_conda_environment(model_name: str, model: ModelConfig) -> Path:
    """Return the absolute path of the YAML file that defines the conda environment of `model`.

    `model.environment` is the path of that file, or the name of an environment that ships with
    rocflow. If that key is unset, the default environment of the model's loader is used. If the
    file does not exist, raise an InputError that names `model_name`.
    """
    environment = model.environment or registry.get_loader(model).environment
    bundled_directory = BUNDLE_DIRECTORY / "envs"
    if environment.endswith((".yaml", ".yml")):
        path = Path(environment)
    else:
        path = bundled_directory / f"{environment}.yaml"
    if not path.is_file():
        bundled_names = sorted(file.stem for file in bundled_directory.glob("*.yaml"))
        raise InputError(
            f"models.{model_name}.environment is `{environment}`, which is neither a bundled"
            f" environment nor an existing file.\nSet that key to a bundled environment"
            f" ({', '.join(f'`{name}`' for name in bundled_names)}), or to the path of a conda"
            " environment's .yaml file."
        )
    return path.absolute()
