"""Rendering of report.html from the Jinja templates, and of each dataset's roc.png."""

import html
import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from markupsafe import Markup

from rocflow import __version__
from rocflow.analysis.leaderboard import ModelName, format_model_names
from rocflow.analysis.part_counts import PartCounts
from rocflow.analysis.run_summary import RunSummary
from rocflow.figures.display_names import format_class_name, shorten_name, shorten_names
from rocflow.figures.renderer import open_renderer
from rocflow.figures.thresholds import ARGMAX_RULE, format_threshold
from rocflow.records import NO_ESTIMATE
from rocflow.report import embedded_images, number_formats
from rocflow.report.datasets import DatasetReport, build_dataset_reports
from rocflow.report.gallery import build_gallery
from rocflow.report.input_schema import list_schema_entries
from rocflow.report.operating_points import RATE_LABELS
from rocflow.store.parameters import (
    find_differing_columns,
    flatten_parameters,
    format_parameter_value,
)

if TYPE_CHECKING:
    from rocflow.io.rows import RowSource

MAX_PAGE_BYTES = 4_800_000
_SCRIPT_FILES = ("tables.js", "figures.js", "slider.js")  # the others use the first's helpers
_MAX_SLICE_ROWS = 2_000  # total for the page, not counting each dataset's first table


def _format_inline_code(text: str) -> Markup:
    """Escape `text` for HTML, and wrap each span between backticks in a <code> element."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text)))


@cache
def _insert_word_breaks(name: str) -> Markup:
    """Escape `name` for HTML, and allow a long `name` to wrap.

    If `name` has more than 16 characters, a <wbr> tag is inserted after each "_" and "/" that is
    not the last character.
    """
    text = html.escape(name)
    return Markup(re.sub("(?<=[_/])(?=.)", "<wbr>", text) if len(name) > 16 else text)


def _split_evenly(items: Sequence[Any], max_batch_size: int) -> list[Sequence[Any]]:
    """Split `items` into as few consecutive batches as possible of at most `max_batch_size` items.

    All batches except the last have the same size, which is as small as possible.
    """
    if not items:
        return []
    batch_count = math.ceil(len(items) / max_batch_size)
    batch_size = math.ceil(len(items) / batch_count)
    return [items[start : start + batch_size] for start in range(0, len(items), batch_size)]


class _EagerUndefined(StrictUndefined):
    """An undefined value that raises `UndefinedError` as soon as a template looks it up.

    `StrictUndefined` raises only when the value is used, so a misspelt attribute would silently
    fail a test such as `is none`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fail_with_undefined_error()


@cache
def _load_template() -> Template:
    """Load page.html, with the filters, tests and constants that the templates use."""
    template_directory = Path(__file__).with_name("templates")
    environment = Environment(
        loader=FileSystemLoader(template_directory),
        autoescape=True,
        undefined=_EagerUndefined,
        optimized=False,  # optimising takes longer than it saves
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "count_parts": PartCounts.from_manifest,
        "encode_example_uri": embedded_images.encode_example_uri,
        "find_differing_columns": find_differing_columns,
        "format_class_name": format_class_name,
        "format_count": number_formats.format_count,
        "format_inline_code": _format_inline_code,
        "format_integer": "{:,}".format,
        "format_interval": number_formats.format_interval,
        "format_model_names": format_model_names,
        "format_number": number_formats.format_number,
        "format_p_value": number_formats.format_p_value,
        "format_parameter_value": format_parameter_value,
        "format_threshold": format_threshold,
        "format_tick": number_formats.format_tick,
        "format_timestamp": number_formats.format_timestamp,
        "format_value": number_formats.format_value,
        "get_headline_estimate": lambda entry, metric: entry.headline.get(metric, NO_ESTIMATE),
        "get_parameters": lambda record: flatten_parameters(record.meta, record.params),
        "insert_word_breaks": _insert_word_breaks,
        "list_schema_entries": list_schema_entries,
        "shorten_name": cache(shorten_name),
        "shorten_names": shorten_names,
        "split_evenly": _split_evenly,
    }
    environment.tests |= {
        "containing": lambda container, item: item in container,
        "finite": math.isfinite,
        "model_name": lambda fragment: isinstance(fragment, ModelName),
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    constants = {
        "argmax_rule": ARGMAX_RULE,
        "build_chart_scale": number_formats.ChartScale.from_estimates,
        "rate_labels": RATE_LABELS,
        "rocflow_version": __version__,
        "scripts": [(template_directory / name).read_text("utf-8") for name in _SCRIPT_FILES],
        "style": (template_directory / "page.css").read_text("utf-8"),
        "uncompressed_model_count": embedded_images.UNCOMPRESSED_MODEL_COUNT,
    }
    return environment.get_template("page.html", globals=constants)


def _count_models_with_slice_tables(report: DatasetReport, dataset_count: int) -> int:
    """Return how many top-ranked models in `report` get a table of all their slices.

    The result is 0 if no model has slices. Otherwise the best model gets a table, and further
    models get a table while a row limit allows. The limit is `_MAX_SLICE_ROWS` divided by
    `dataset_count`, which is the number of evaluated datasets in report.html.
    """
    slice_count = max((len(details.slices) for details in report.model_details.values()), default=0)
    if not slice_count:
        return 0
    return min(len(report.model_details), 1 + _MAX_SLICE_ROWS // dataset_count // slice_count)


def render_report(
    summary: RunSummary,
    inputs: Mapping[embedded_images.DatasetModelKey, RowSource],
    example_count: int,
) -> dict[str, bytes]:
    """Render report.html and each dataset's roc.png, and return their contents by path.

    The paths are relative to the results directory. A dataset with no evaluated model has no
    roc.png. `inputs` maps (dataset name, model name) to the model's input rows. If those rows are
    images or texts, the model gets a gallery of up to `example_count` misclassified rows. Per-model
    figures and gallery examples are dropped as needed to keep the page within `MAX_PAGE_BYTES`.
    Tables are never dropped, so the page can still exceed that size.
    """
    reports = build_dataset_reports(summary)
    evaluated_reports = [report for report in reports if report.model_details]
    files = {}
    plots = {}
    with open_renderer() as renderer:
        for report in evaluated_reports:
            plots[report.name], png = embedded_images.render_dataset_plots(renderer, report)
            files[f"{report.name}/roc.png"] = png
    misclassifications = {}
    for report in evaluated_reports:
        for entry in report.detailed_entries:
            key = (report.name, entry.model)
            if example_count and key in inputs:
                misclassifications[key] = build_gallery(entry.version, inputs[key], example_count)
    context = {
        "summary": summary,
        "reports": reports,
        "evaluated_reports": evaluated_reports,
        "model_labels": {report.name: report.build_model_labels(44) for report in reports},
        "short_model_labels": {report.name: report.build_model_labels(30) for report in reports},
        "slice_table_counts": {
            report.name: _count_models_with_slice_tables(report, len(evaluated_reports))
            for report in evaluated_reports
        },
        "plots": plots,
        "misclassifications": misclassifications,
    }

    def render_page(max_image_bytes: int) -> bytes:
        """Render report.html, and return it encoded as UTF-8.

        The per-model figures and the galleries of misclassified rows are limited to an estimated
        total of `max_image_bytes`. The galleries use at most a third of that limit.
        """
        examples = embedded_images.select_examples(misclassifications, max_image_bytes // 3)
        example_bytes = sum(map(embedded_images.estimate_example_bytes, chain(*examples.values())))
        figures = embedded_images.select_figures(evaluated_reports, max_image_bytes - example_bytes)
        page = _load_template().render(context, embedded_examples=examples, figures=figures)
        return page.encode(errors="replace")

    # Tables have priority. If the page is too large, images get only the bytes that remain.
    page = render_page(MAX_PAGE_BYTES)
    if len(page) > MAX_PAGE_BYTES:
        page = render_page(MAX_PAGE_BYTES - len(render_page(0)))
    return files | {"report.html": page}
