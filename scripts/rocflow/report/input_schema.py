"""Descriptions of a version's input schema, for the HTML report and the methods paragraph."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rocflow.formatting import join_list
from rocflow.report.datasets import DatasetReport
from rocflow.report.number_formats import format_count
from rocflow.store.manifest import Manifest

MAX_LISTED_COLUMNS = 40
MAX_LISTED_MODELS = 20
Escape = Callable[[object], str]


def _format_inputs(schema: Mapping[str, Any], escape: Escape) -> str:
    """Describe the model inputs in `schema`, which is the `input_schema` of a manifest.

    The result is "image files", or the shape and dtype of an array's rows, or the names and types
    of a table's first `MAX_LISTED_COLUMNS` columns. `escape` is applied to each name and type.
    Returns "" if `schema` records no inputs.
    """
    if schema.get("kind") == "images":
        return "image files"
    if schema.get("kind") == "array":
        shape = " \N{MULTIPLICATION SIGN} ".join(map(str, schema["row_shape"])) or "1"
        return f"arrays of shape {shape} ({escape(schema['dtype'])})"
    if schema.get("kind") != "table":
        return ""
    columns = list(schema["columns"].items())[:MAX_LISTED_COLUMNS]
    text = ", ".join(f"{escape(name)} ({escape(type_name)})" for name, type_name in columns)
    if omitted_count := schema["column_count"] - len(columns):
        text += f" and {omitted_count:,} more"
    return f"{format_count(schema['column_count'], 'column')}: {text}"


def _format_time_ranges(schema: Mapping[str, Any]) -> str:
    """Format the date ranges of the training and validation rows in a manifest's input `schema`.

    Each range has the form "validation rows from START to END". Returns "" if `schema` has no date
    ranges, which only a split by time records.
    """
    time_ranges = schema.get("time_ranges", {}).items()
    return ", and ".join(
        f"{subset} rows from {start} to {end}" for subset, (start, end) in time_ranges
    )


def list_schema_entries(manifest: Manifest) -> list[tuple[str, str]]:
    """Return (label, text) pairs that describe the model inputs in `manifest`, for report.html.

    The "Input schema" pair describes the inputs' type, shape or columns. The "Split by time" pair
    gives the date ranges of the training and validation rows. A pair is omitted if `manifest` has
    no such data. If an older release of rocflow wrote `manifest` without an input schema, the only
    pair says that the schema was not recorded.
    """
    if manifest.input_schema is None:
        return [("Input schema", "not recorded by the release of rocflow that stored this version")]
    entries = {
        "Input schema": _format_inputs(manifest.input_schema, str),
        "Split by time": _format_time_ranges(manifest.input_schema),
    }
    return [(label, text) for label, text in entries.items() if text]


def describe_inputs(report: DatasetReport, escape: Escape) -> Iterator[str]:
    """Yield the sentences of methods.md that describe the inputs of the models in `report`.

    If the dataset was split by time, a first sentence gives the date ranges. Models with the same
    inputs then share one sentence, and at most `MAX_LISTED_MODELS` such sentences are yielded.
    `escape` is applied to model names, column names and type names.
    """
    entries = report.leaderboard.entries
    schemas = [entry.manifest.input_schema or {} for entry in entries]
    if time_ranges := next(filter(None, map(_format_time_ranges, schemas)), None):
        yield f"This gave {time_ranges}."
    models_by_inputs: dict[str, list[str]] = {}
    for entry, schema in zip(entries, schemas, strict=True):
        is_recorded = entry.manifest.input_schema is not None
        inputs = _format_inputs(schema, escape) if is_recorded else "not recorded"
        if inputs:
            models_by_inputs.setdefault(inputs, []).append(escape(entry.model))
    for inputs, models in list(models_by_inputs.items())[:MAX_LISTED_MODELS]:
        if len(models) == len(entries):
            yield f"The inputs were {inputs}."
        else:
            model_names = join_list(models, MAX_LISTED_MODELS, last_separator=" and ")
            yield f"The inputs of {model_names} were {inputs}."
