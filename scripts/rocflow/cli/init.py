"""The `rocflow init` command, which writes the example project or a config for the user's files."""

import json
import os
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from rocflow.bundle import BUNDLE_DIRECTORY
from rocflow.errors import InputError

_ARRAY_SUFFIXES = (".npy", ".npz", ".csv", ".tsv", ".txt", ".parquet", ".xlsx")


def run_init(options: Namespace) -> None:
    """Write a config.yaml for the data and model files in `options` into `options.directory`.

    If `options` names no files, the example project is written instead. Raises `InputError`, before
    writing anything, if the options are invalid or an output file already exists.
    """
    directory: Path = options.directory
    if options.x or options.y or options.table or options.images or options.model:
        files = {directory / "config.yaml": _render_config(options).encode()}
        next_step = "Choose its split and read its comments, then run"
    else:
        example_paths = [
            BUNDLE_DIRECTORY / "config.yaml",
            *sorted((BUNDLE_DIRECTORY / "examples" / "basic").glob("*.*")),
        ]
        files = {
            directory / path.relative_to(BUNDLE_DIRECTORY): path.read_bytes()
            for path in example_paths
        }
        next_step = "Now run"
    if existing_paths := [str(path) for path in files if os.path.lexists(path)]:
        raise InputError(
            f"{existing_paths[0]} already exists, so no file was written.\n"
            "Move or delete that file, or pass another output directory: `rocflow init DIR`."
        )
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(content)
    location = "" if directory == Path() else f", in {directory}"
    print(f"Wrote {directory / 'config.yaml'}. {next_step}{location}: rocflow run")


def _validate_options(options: Namespace, trained_model_paths: list[Path]) -> None:
    """Raise `InputError` if the `options` of `rocflow init` are incomplete or name a missing path.

    Labels (`--y` or `--images`) are always required. `--model` is required unless `--table` is set.
    Model inputs (`--x`, `--table` or `--images`) are required if `trained_model_paths` is not
    empty. That list holds the `--model` files that are not arrays of scores. The existence of a
    path that contains "*" is not checked.
    """
    if not options.y and not options.images:
        if options.table:
            raise InputError(
                f"the labels are missing: --table {options.table} was passed without --y.\n"
                "Pass --y COLUMN with the name of the table's label column."
            )
        raise InputError(
            "the labels are missing: neither --y nor --images was passed.\n"
            "Pass --y FILE with the labels, or --images DIR with a subdirectory for each class."
        )
    if not options.model and not options.table:
        raise InputError(
            "the models are missing: neither --model nor --table was passed.\n"
            "Pass --model with one or more trained model files or score arrays, or pass --table"
            " FILE to fit estimators to a table."
        )
    if trained_model_paths and not (options.x or options.table or options.images):
        raise InputError(
            f"--model {trained_model_paths[0]} is a trained model, which needs inputs to score,"
            " but no inputs were passed.\n"
            "Pass the inputs with --x FILE, --table FILE or --images DIR."
        )
    option_paths = [("--x", options.x), ("--table", options.table), ("--images", options.images)]
    option_paths += [("--model", path) for path in options.model]
    if options.y and not options.table:
        option_paths.append(("--y", Path(options.y)))
    for option, path in option_paths:
        if path and "*" not in str(path) and not path.exists():
            raise InputError(
                f"{option} {path} does not exist.\n"
                f"Pass a path that is absolute or relative to the working directory, {Path.cwd()}."
            )


def _render_config(options: Namespace) -> str:
    """Return the text of a config.yaml for the data and model files that `options` name.

    Relative paths are rewritten to be relative to `options.directory`. Raises `InputError` if
    `_validate_options` rejects `options`.
    """
    from jinja2 import Environment, PackageLoader

    def format_config_path(path: Path | str) -> str:
        if Path(path).is_absolute():
            return str(path)
        return os.path.relpath(Path(path).absolute(), options.directory.resolve())

    keys_by_path = {
        path: "scores" if path.suffix.lower() in _ARRAY_SUFFIXES else "file"
        for path in options.model
    }
    _validate_options(options, [path for path, key in keys_by_path.items() if key == "file"])
    names = [path.stem.replace("*", "").strip("-_. ") or "model" for path in keys_by_path]
    if len(set(names)) < len(names):
        names = [f"{name}-{ordinal}" for ordinal, name in enumerate(names, 1)]
    environment = Environment(
        loader=PackageLoader("rocflow.cli", "."), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["text"] = lambda text: json.dumps(text, ensure_ascii=False)
    environment.filters["path"] = format_config_path
    models = [
        (name, key, path) for name, (path, key) in zip(names, keys_by_path.items(), strict=True)
    ]
    table_details = _inspect_table(options.table, options.y) if options.table else {}
    template = environment.get_template("config.yaml.jinja")
    return template.render({"dataset": "data"} | vars(options) | table_details, models=models)


def _inspect_table(table_path: Path, label_column: str) -> dict[str, Any]:
    """Read the table at `table_path`, and return these variables for the config.yaml template.

    - `dataset`: the stem of the file name.
    - `classes`: the distinct non-blank values in `label_column`.
    - `has_blanks`: whether `label_column` has a blank value.
    - `ids`: the names of the text columns that have a different value in every row.

    If reading the table raises `InputError`, the error is suppressed, and only the variables that
    were computed before the error are returned.
    """
    import numpy as np

    from rocflow.config.schema import BLANK_LABEL, ArraySource
    from rocflow.data.row_selection import encode_with_blanks
    from rocflow.io.sources import open_rows, read_array
    from rocflow.io.tables.rows import TableRows

    variables: dict[str, Any] = {"dataset": table_path.stem.strip(". ") or "data"}
    with suppress(InputError):  # `rocflow run` reports it, when there is a config to correct
        labels = encode_with_blanks(
            read_array(ArraySource(file=table_path, column=label_column), "labels")
        ).categories
        variables["classes"] = [name for name in labels if name != BLANK_LABEL]
        variables["has_blanks"] = BLANK_LABEL in labels
        if isinstance(x := open_rows(ArraySource(file=table_path)), TableRows):
            variables["ids"] = x.find_unique_text_columns(np.arange(len(x)))
    return variables
