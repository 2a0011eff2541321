"""Encoding of the images embedded in report.html, and their selection within a size limit."""

import gzip
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from rocflow.analysis.leaderboard import LeaderboardEntry
from rocflow.figures.display_names import format_class_name, shorten_name
from rocflow.figures.lines import compute_polyline
from rocflow.figures.model_comparison import ComparisonPlot
from rocflow.figures.renderer import FIGURE_WIDTH, FigureRenderer
from rocflow.figures.version_figures import FIGURE_SPECS, render_version_figures
from rocflow.report.datasets import DatasetReport
from rocflow.report.gallery import MisclassifiedExample
from rocflow.store.formats import has_legacy_figures
from rocflow.store.version import Version

DatasetModelKey = tuple[str, str]  # dataset and model

UNCOMPRESSED_MODEL_COUNT = 3  # per dataset; their figures are visible without JavaScript
_MARKUP_BYTES = 300  # of the HTML around an image, excluding user-supplied names
_OVERLAY_GRID_SIZE = 80


@dataclass(frozen=True)
class EmbeddedImage:
    """An SVG figure, encoded for embedding in the page."""

    name: str
    heading: str
    # A data URI or, if `is_compressed`, base64 gzip data that figures.js decompresses on demand.
    data: str
    is_compressed: bool = False


@dataclass(frozen=True)
class EmbeddedPlot:
    """A plot of several models, with the geometry needed to highlight one model's curve over it."""

    image: EmbeddedImage
    size: tuple[float, float] = (0, 0)  # in points
    axes_box: tuple[float, float, float] = (0, 0, 0)  # left, top and side length, in points
    # Each model's SVG polyline points, in coordinates from 0 to 1,000 across the axes.
    overlay_lines: Sequence[str] = field(default_factory=list)


def _encode_svg_uri(svg: bytes) -> str:
    return "data:image/svg+xml;base64," + b64encode(svg).decode()


def encode_example_uri(example: MisclassifiedExample) -> str:
    """Return the thumbnail of `example` as a data URI."""
    return f"data:image/{example.image_format};base64,{b64encode(example.image).decode()}"


def _iter_overlay_lines(plot: ComparisonPlot) -> Iterator[str]:
    """Yield each model's curve in `plot` as the `points` attribute of an SVG polyline.

    The report uses these polylines to highlight one model on the plot. Each curve is downsampled.
    Its coordinates are scaled so that (0, 0) is the top left corner of the axes and (1000, 1000) is
    the bottom right corner. An undefined curve yields "".
    """
    (left, right), (bottom, top) = plot.limits
    for model in plot.models.values():
        curve = model.by_type[plot.curve_type]
        if not len(curve.x):
            yield ""
            continue
        x = (curve.x - left) / (right - left)
        y = (top - curve.y) / (top - bottom)
        points = compute_polyline(plot.curve_type, x, y, _OVERLAY_GRID_SIZE)
        coordinates = (1000 * points.T).round().astype(int).ravel()
        yield " ".join(map(str, coordinates.tolist()))


def render_dataset_plots(
    renderer: FigureRenderer, report: DatasetReport
) -> tuple[list[EmbeddedPlot], bytes]:
    """Render the plots that compare the models in `report`, and return (SVG plots, PNG bytes).

    The SVG plots are `report.comparison_plots`, followed by a plot of the learning curves if there
    are any. The PNG shows the ROC plot, and is b"" if `report.comparison_plots` is empty.
    """
    subtitle = shorten_name(report.name, 22)
    positive_class = report.leaderboard.positive
    if positive_class is not None:
        subtitle += f" · positive: {shorten_name(format_class_name(positive_class), 14)}"
    embedded_plots: list[EmbeddedPlot] = []
    roc_png = b""
    for plot in report.comparison_plots:
        renderer.draw_plot(plot.draw_curves, plot.heading, subtitle)
        if not embedded_plots:
            roc_png = renderer.to_png()
        left, bottom, axes_size = renderer.axes_box
        embedded_plots.append(
            EmbeddedPlot(
                image=EmbeddedImage(plot.name, plot.heading, _encode_svg_uri(renderer.to_svg())),
                size=(FIGURE_WIDTH, renderer.height),
                axes_box=(left, renderer.height - bottom - axes_size, axes_size),
                overlay_lines=list(_iter_overlay_lines(plot)),
            )
        )
    if report.learning_curves:
        heading = "Learning curve"
        renderer.draw_plot(report.draw_learning_curves, heading, subtitle)
        image = EmbeddedImage("learning_curve", heading, _encode_svg_uri(renderer.to_svg()))
        embedded_plots.append(EmbeddedPlot(image))
    return embedded_plots, roc_png


def _estimate_text_bytes(text: str) -> int:
    """Estimate the bytes that `text` adds to report.html, as 10 bytes for each character.

    The estimate allows for `text` to appear twice, and for HTML escaping.
    """
    return 10 * len(text)


def _iter_entries_by_rank(
    reports: Sequence[DatasetReport],
) -> Iterator[tuple[int, DatasetModelKey, LeaderboardEntry]]:
    """Yield (rank, (dataset name, model name), entry) for the `detailed_entries` of `reports`.

    The best model of a dataset has rank 0. The entries of rank 0 of all datasets are yielded first,
    then the entries of rank 1, and so on.
    """
    for rank, entries in enumerate(zip_longest(*(report.detailed_entries for report in reports))):
        for report, entry in zip(reports, entries, strict=True):
            if entry:
                yield rank, (report.name, entry.model), entry


def _load_svgs(version: Version) -> dict[str, bytes]:
    """Return the contents of the SVG figures of `version`, by file name.

    If the version is in results format 1, whose legends are outdated, the figures are rendered from
    its tables instead of being read from disk.
    """
    manifest = version.manifest
    if has_legacy_figures(manifest):
        tables = {name: version.load_table(name) for name in version.table_names}
        title = f"{manifest.dataset} · {manifest.model}"
        return render_version_figures(
            tables, title, manifest.layout, version.get_settings().confidence
        )
    names = (f"{name}.svg" for name in FIGURE_SPECS)
    return {
        name: version.get_verified_path(name).read_bytes()
        for name in names
        if name in manifest.outputs
    }


def _iter_embedded_figures(version: Version, is_compressed: bool) -> Iterator[EmbeddedImage]:
    """Yield an `EmbeddedImage` for each SVG figure of `version`.

    If `is_compressed`, the image data is the gzipped SVG in base64. Otherwise the data is a data
    URI.
    """
    svgs = _load_svgs(version)
    for name, spec in FIGURE_SPECS.items():
        svg = svgs.get(f"{name}.svg")
        if not svg:
            continue
        if is_compressed:
            data = b64encode(gzip.compress(svg, 6, mtime=0)).decode()
        else:
            data = _encode_svg_uri(svg)
        yield EmbeddedImage(name, spec.heading, data, is_compressed)


def select_figures(
    reports: Sequence[DatasetReport], max_bytes: int
) -> dict[DatasetModelKey, list[EmbeddedImage]]:
    """Encode the models' figures for report.html, up to an estimated total of `max_bytes`.

    The result is keyed by (dataset name, model name). The best model of every dataset is added
    first, then the second best of every dataset, and so on. Selection stops at the first model
    whose figures do not fit. Figures are gzipped, except those of the best
    `UNCOMPRESSED_MODEL_COUNT` models of each dataset.
    """
    selected_figures = {}
    total_bytes = 0
    for rank, key, entry in _iter_entries_by_rank(reports):
        is_compressed = rank >= UNCOMPRESSED_MODEL_COUNT
        images = list(_iter_embedded_figures(entry.version, is_compressed))
        overhead_bytes = _MARKUP_BYTES + _estimate_text_bytes("".join(key))
        total_bytes += sum(len(image.data) + overhead_bytes for image in images)
        if total_bytes > max_bytes:
            break
        selected_figures[key] = images
    return selected_figures


def estimate_example_bytes(example: MisclassifiedExample) -> int:
    """Estimate the bytes that the thumbnail, text and markup of `example` add to report.html."""
    text = example.actual + example.predicted + example.file_name + example.text
    return len(example.image) * 4 // 3 + _MARKUP_BYTES + _estimate_text_bytes(text)


def select_examples(
    examples: Mapping[DatasetModelKey, Sequence[MisclassifiedExample]], max_bytes: int
) -> dict[DatasetModelKey, list[MisclassifiedExample]]:
    """Return the `examples` that fit in an estimated total of `max_bytes` in report.html.

    `examples` and the result are keyed by (dataset name, model name). The first example of every
    model is added, then the second example of every model, and so on. Selection stops at the first
    example that does not fit. All keys are kept, so a list in the result may be empty.
    """
    selected: dict[DatasetModelKey, list[MisclassifiedExample]] = {key: [] for key in examples}
    total_bytes = 0
    for examples_at_rank in zip_longest(*examples.values()):
        for key, example in zip(examples, examples_at_rank, strict=True):
            if example is None:
                continue
            total_bytes += estimate_example_bytes(example)
            if total_bytes <= max_bytes:
                selected[key].append(example)
    return selected
