"""Expands a configured model into series members (patterns, grids) and variants (folds, seeds)."""

import glob
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from natsort import natsorted

from rocflow.config.field_types import validate_directory_name
from rocflow.config.grids import expand_grid
from rocflow.config.paths import has_placeholder, is_file_reference, is_pattern, list_literal_paths
from rocflow.config.schema import ColumnOrFile, Config, ModelConfig
from rocflow.errors import InputError

_WILDCARD = re.compile(r"(\*\*/|\*+|\?+|\[!?\]?[^\]]*\])")
_PLACEHOLDER = re.compile(r"(\{fold\}|\{seed\})")
# The name and the regular expression of the group that matches each placeholder in a path.
_PLACEHOLDER_GROUPS = {"{fold}": ("fold", "[^/]+?"), "{seed}": ("seed", "[0-9]+")}


@dataclass(frozen=True)
class Member:
    """One separately evaluated model: an entry under `models`, or one member of its series."""

    name: str
    model: ModelConfig
    series: str | None = None
    is_grid: bool = False

    @property
    def config_name(self) -> str:
        """The key under `models` in the config that this member was expanded from."""
        return self.series or self.name


@dataclass(frozen=True)
class Variant:
    """A member's config with `{fold}` and `{seed}` filled in, and the values that were used.

    `fold` or `seed` is None if the model does not depend on it.
    """

    model: ModelConfig
    fold: str | None = None
    seed: str | None = None

    @property
    def unresolved_templates(self) -> list[str]:
        """The strings in the `file`, `scores` and `params` of `model` with an unfilled placeholder.

        `{fold}` remains if the dataset has no folds and no file name supplied a value.
        """
        return _list_templates(self.model)


def expand_members(name: str, config: Config) -> list[Member]:
    """Return a `Member` for each separately evaluated model that `config.models[name]` defines.

    A glob pattern in the model's `file` or `scores` gives one member for each match. A `grid` gives
    one member for each combination of parameter values, for each match if there is also a pattern.
    A model with no pattern and no grid gives one member called `name`. Raise InputError if the
    pattern matches no file, or gives an invalid or duplicate member name.
    """
    model = config.models[name]
    path = _get_source_path(model, config)
    if path and is_pattern(path):
        members = _expand_pattern(name, model, path)
    else:
        members = [Member(name, model)]
    if not model.grid:
        return members
    grid_members = []
    for member in members:
        for member_name, params in expand_grid(member.name, member.model).items():
            grid_model = replace(member.model, params=params, grid={})
            grid_members.append(Member(member_name, grid_model, series=name, is_grid=True))
    return grid_members


def _get_source_path(model: ModelConfig, config: Config) -> str | None:
    """Return the path in the model's `file` or `scores`.

    Return None if the model has neither, or if `scores` names a column of a dataset's table.
    """
    scores = model.scores
    if isinstance(scores, ColumnOrFile) and not is_file_reference(scores):
        dataset_names = model.datasets or config.datasets
        if any(config.datasets[name].table for name in dataset_names):
            return None
    path = scores.file if scores else model.file
    return None if path is None else str(path)


def _transform_source_path(model: ModelConfig, transform: Callable[[str], str]) -> ModelConfig:
    """Return a copy of `model` with `transform` applied to the path in its `file` or `scores`.

    If `scores` is a `ColumnOrFile`, which may name either a column or a file, `transform` is also
    applied to that name. A model without `file` or `scores` is returned unchanged.
    """
    scores = model.scores
    if scores is None:
        if model.file is None:
            return model
        return replace(model, file=Path(transform(str(model.file))))
    if scores.file:
        scores = replace(scores, file=Path(transform(str(scores.file))))
    if isinstance(scores, ColumnOrFile):
        scores = replace(scores, name=transform(scores.name))
    return replace(model, scores=scores)


def _expand_pattern(name: str, model: ModelConfig, pattern: str) -> list[Member]:
    """Return a `Member` of `model` for each distinct match of the glob `pattern`, naturally sorted.

    A member's name is `name` and the text that each wildcard matched, joined by hyphens. The same
    text replaces the wildcards in the model's `meta` path. Raise InputError if no file matches, or
    if a member's name is invalid or not unique.
    """
    members: dict[str, Member] = {}
    paths_by_name: dict[str, str] = {}
    for file_path, groups in _iter_matches(pattern, expands_wildcards=True):
        wildcard_values = [value for key, value in groups.items() if key.startswith("wildcard")]
        segments = [segment for value in wildcard_values for segment in value.split("/") if segment]
        member_name = "-".join([name, *segments])
        try:
            validate_directory_name(member_name)
        except ValueError as error:
            raise InputError(
                f'model "{name}": the match {file_path} gives an invalid member name: {error}.\n'
                f"Rename {file_path}."
            ) from None
        path = _replace_wildcards(pattern, wildcard_values)
        if paths_by_name.setdefault(member_name, path) != path:
            raise InputError(
                f'model "{name}": {paths_by_name[member_name]} and {path} both map to the member'
                f' name "{member_name}".\nRename one of the two files.'
            )
        member_model = _transform_source_path(model, lambda _, path=path: path)  # type: ignore[misc]
        if isinstance(model.meta, Path):
            meta_path = Path(_replace_wildcards(str(model.meta), wildcard_values))
            member_model = replace(member_model, meta=meta_path)
        members[member_name] = Member(member_name, member_model, series=name)
    if not members:
        raise InputError(
            f'model "{name}": no file matches {pattern}.\n'
            "Check the pattern. Paths are relative to the working directory."
        )
    return list(members.values())


def _replace_wildcards(pattern: str, values: Sequence[str]) -> str:
    """Replace the wildcards of `pattern` with `values` in order, and keep any extra wildcards."""
    remaining_values = iter(values)
    return _WILDCARD.sub(lambda wildcard: next(remaining_values, wildcard[0]), pattern)


def _translate_wildcard(wildcard: str) -> str:
    """Return the regular expression for one glob wildcard."""
    if wildcard == "**/":
        return ".*/|"
    if wildcard == "**":
        return ".*"
    if wildcard.startswith("*"):
        return "[^/]*"
    if wildcard.startswith("?"):
        return f".{{{len(wildcard)}}}"
    return "."  # a character class, which `glob` has already checked


def _iter_matches(pattern: str, expands_wildcards: bool) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield (path, captured text by name) for each existing path that matches the glob `pattern`.

    The text that the placeholders `{fold}` and `{seed}` matched has the keys "fold" and "seed". The
    text that each glob wildcard matched has a key that starts with "wildcard". If
    `expands_wildcards` is False, characters such as `*` match only themselves, but the placeholders
    still match.
    """
    regex = ""
    glob_pattern = ""
    segments = _WILDCARD.split(pattern) if expands_wildcards else [pattern]
    for index, segment in enumerate(segments):
        is_wildcard = index % 2 == 1
        if is_wildcard:
            regex += f"(?P<wildcard{index}>{_translate_wildcard(segment)})"
            glob_pattern += segment
            continue
        for token in _PLACEHOLDER.split(segment):
            if token not in _PLACEHOLDER_GROUPS:
                regex += re.escape(token)
                glob_pattern += glob.escape(token)
                continue
            group_name, group_regex = _PLACEHOLDER_GROUPS[token]
            if f"(?P<{group_name}>" in regex:  # a repeated placeholder must have the same value
                regex += f"(?P={group_name})"
            else:
                regex += f"(?P<{group_name}>{group_regex})"
            glob_pattern += "?*"
    for path in natsorted(glob.glob(glob_pattern, recursive=True)):  # noqa: PTH207
        if match := re.fullmatch(regex, path, re.DOTALL):
            yield path, match.groupdict()


def _iter_strings(value: Any) -> Iterator[str]:
    """Yield every string in `value`, recursing into mapping values, lists and tuples."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _iter_strings(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_strings(item)


def _list_templates(model: ModelConfig) -> list[str]:
    """Return the strings in the `file`, `scores` and `params` of `model` that have a placeholder.

    The placeholders are `{fold}` and `{seed}`.
    """
    values: list[Path | str | int | None] = [model.file]
    if model.scores:
        values += [model.scores.file, model.scores.column]
    values += _iter_strings(model.params)
    return [str(value) for value in values if has_placeholder(value)]


def _fill_placeholders(
    value: Any, fold: str | None, seed: str | None, converts_integers: bool = False
) -> Any:
    """Return a copy of `value` with `fold` and `seed` replacing `{fold}` and `{seed}` in strings.

    Dict values and list items are processed recursively. If `fold` or `seed` is None, the
    corresponding placeholder is kept. If `converts_integers` is True, a string that consists of one
    placeholder becomes an int when the replacement has only digits.
    """
    if isinstance(value, dict):
        return {
            key: _fill_placeholders(item, fold, seed, converts_integers)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_fill_placeholders(item, fold, seed, converts_integers) for item in value]
    if not isinstance(value, str):
        return value
    replacements = {"{fold}": fold, "{seed}": seed}
    filled = _PLACEHOLDER.sub(lambda match: replacements[match[0]] or match[0], value)
    if converts_integers and value in replacements and filled.isdecimal():
        return int(filled)
    return filled


def _build_variant(model: ModelConfig, fold: str | None, seed: str | None) -> Variant:
    model = _transform_source_path(model, lambda path: _fill_placeholders(path, fold, seed))
    if model.scores and model.scores.column:
        column = _fill_placeholders(model.scores.column, fold, seed)
        model = replace(model, scores=replace(model.scores, column=column))
    params = _fill_placeholders(model.params, fold, seed, converts_integers=True)
    return Variant(replace(model, params=params), fold, seed)


def expand_variants(member: Member, dataset_folds: Sequence[str] | None) -> list[Variant]:
    """Return a `Variant` of `member` for each combination of its folds and seeds.

    `dataset_folds` has the names of the dataset's folds, and is None or empty if they are unknown
    or there are none. If the model uses the placeholder `{fold}`, the folds are `dataset_folds`, or
    else the values in the matching file names. The seeds are the model's `seeds`, or else the
    values that `{seed}` matches in file names. A model without folds or seeds gives one variant.

    Raise InputError if the folds in the file names differ from `dataset_folds`, or if the model
    uses `{seed}` but has no `seeds` and no matching file.
    """
    model = member.model
    templates = _list_templates(model)
    file_values = _find_placeholder_values(templates)
    fold_template = next((template for template in templates if "{fold}" in template), None)
    seed_template = next((template for template in templates if "{seed}" in template), None)

    folds: Sequence[str | None] = [None]
    if fold_template:
        file_folds = natsorted(file_values["fold"])
        if dataset_folds and file_folds and set(file_folds) != set(dataset_folds):
            raise InputError(
                f'model "{member.name}": {fold_template} has the folds {", ".join(file_folds)}, but'
                f" the dataset has {', '.join(dataset_folds)}.\n"
                "Provide exactly one file for each fold of the dataset."
            )
        folds = dataset_folds or file_folds or [None]

    seeds: Sequence[str | None] = [None]
    if model.seeds:
        seeds = [str(seed) for seed in model.seeds]
    elif seed_template:
        seeds = natsorted(file_values["seed"])
        if not seeds:
            raise InputError(
                f'model "{member.name}": no file matches {seed_template}.\n'
                f"Check the path, or list the seeds under models.{member.config_name}.seeds."
            )
    return [_build_variant(model, fold, seed) for fold, seed in product(folds, seeds)]


def _find_placeholder_values(templates: Sequence[str]) -> dict[str, set[str]]:
    """Return the text that `{fold}` and `{seed}` in the paths `templates` match in existing paths.

    The result has the keys "fold" and "seed". A template that consists only of placeholders is
    skipped, because it would match every file.
    """
    values: dict[str, set[str]] = {"fold": set(), "seed": set()}
    for template in templates:
        if not _PLACEHOLDER.sub("", template):  # a bare "{fold}" would match every file
            continue
        pattern = str(Path(template).expanduser())
        for _, groups in _iter_matches(pattern, expands_wildcards=False):
            for name, value in groups.items():
                values[name].add(value)
    return values


def list_buildable_paths(config: Config) -> list[Path]:
    """Return the sorted input paths in `config` that a user's own Snakemake rule might produce.

    The placeholders `{fold}` and `{seed}` are replaced by the configured folds and seeds. For a
    glob pattern, the list has the existing matches and the directory before the first wildcard. The
    list also has the parent directories of every path.
    """
    paths = {str(path) for path in list_literal_paths(config)}
    for model in config.models.values():
        for path in _iter_candidate_paths(model, config):
            if not has_placeholder(path) and not _WILDCARD.search(path):
                paths.add(path)
            elif "/" in path or "." in path:
                literal_prefix = re.split(r"[*?[{]", path)[0]
                paths.add(literal_prefix.rpartition("/")[0])
                paths.update(match for match, _ in _iter_matches(path, expands_wildcards=True))
    paths |= {str(directory) for path in paths for directory in Path(path).parents}
    return [Path(path) for path in sorted(paths) if Path(path).name not in ("", "..")]


def _iter_candidate_paths(model: ModelConfig, config: Config) -> Iterator[str]:
    """Yield the possible paths in `model`: its `file` or `scores`, and the strings in `params`.

    A string with `{fold}` or `{seed}` is yielded once for each combination of the fold numbers in
    `config` and the model's `seeds`. A placeholder that has no configured values is kept.
    """
    splits = [config.datasets[name].split for name in model.datasets or config.datasets]
    fold_count = max((split.folds for split in splits if isinstance(split.folds, int)), default=0)
    folds: list[str | None] = [str(fold) for fold in range(fold_count)]
    seeds: list[str | None] = [str(seed) for seed in model.seeds or ()]
    combinations = list(product(folds or [None], seeds or [None]))
    for template in [_get_source_path(model, config), *_iter_strings(model.params)]:
        if template:
            yield from {_fill_placeholders(template, fold, seed) for fold, seed in combinations}
