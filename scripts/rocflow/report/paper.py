"""Writing of the tables, figures and methods paragraph for a journal article."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from rocflow.analysis.run_summary import RunSummary
from rocflow.errors import InputError
from rocflow.figures.renderer import FigureRenderer, open_renderer
from rocflow.figures.version_figures import iter_drawn_figures
from rocflow.hashing import hash_file
from rocflow.io.atomic import write_if_changed
from rocflow.report.datasets import DatasetReport, build_dataset_reports, get_display_layout
from rocflow.report.methods import format_methods_markdown
from rocflow.report.paper_tables import iter_paper_tables

_DPI = 300
_MAX_MODELS_WITH_FIGURES = 16  # per dataset
_DIGESTS_FILE_NAME = ".rocflow-paper.json"  # the SHA-256 of each file when it was written


def write_paper(summary: RunSummary, output_directory: Path) -> list[Path]:
    """Write methods.md, tables and figures into `output_directory`, and return their paths.

    A file that a previous call wrote is deleted if it is no longer generated and was not edited.
    Raises `InputError`, before writing anything, if `summary` has no evaluated model. Also raises
    `InputError` instead of overwriting a file that was edited, or that this function did not write,
    with different content.
    """
    all_reports = build_dataset_reports(summary, max_detailed_models=len(summary.model_results))
    reports = [report for report in all_reports if report.model_details]
    if not reports:
        raise InputError(
            f"cannot write the files for a paper to {output_directory}: no model has a result in"
            " the results directory.\n"
            "Evaluate at least one model with `rocflow run`."
        )
    files = {"methods.md": format_methods_markdown(reports).encode(errors="replace")}
    with open_renderer() as renderer:
        for report in reports:
            for table in iter_paper_tables(report):
                files[f"{report.name}/{table.name}.csv"] = table.to_csv()
                files[f"{report.name}/{table.name}.tex"] = table.to_latex()
            for name in _iter_drawn_figures(renderer, report):
                files[f"{report.name}/{name}.pdf"] = renderer.to_pdf()
                files[f"{report.name}/{name}.png"] = renderer.to_png(_DPI)
    _replace_files(output_directory, files)
    return [output_directory / name for name in files]


def _iter_drawn_figures(renderer: FigureRenderer, report: DatasetReport) -> Iterator[str]:
    """Draw the figures of `report` on `renderer` one at a time, and yield a path for each.

    The path is relative to the dataset's output directory, and has no file extension. The plots
    that compare models and the learning curves come first. The figures of each of the
    `_MAX_MODELS_WITH_FIGURES` top-ranked models follow. The caller must export each figure before
    advancing the iterator. The figures have no heading, because an article gives them captions.
    """
    for plot in report.comparison_plots:
        renderer.draw_plot(plot.draw_curves)
        yield plot.name
    if report.learning_curves:
        renderer.draw_plot(report.draw_learning_curves)
        yield "learning_curve"
    for entry in report.leaderboard.entries[:_MAX_MODELS_WITH_FIGURES]:
        version = entry.version
        tables = {name: version.load_table(name) for name in version.table_names}
        layout = get_display_layout(entry.manifest)
        confidence = version.get_settings().confidence
        for name in iter_drawn_figures(renderer, tables, None, layout, confidence):
            yield f"models/{entry.model}/{name}"


def _read_recorded_digests(directory: Path) -> dict[str, str]:
    """Return the SHA-256 digest of each file that `write_paper` last wrote to `directory`.

    The keys are paths relative to `directory`. The result is empty if the file
    `_DIGESTS_FILE_NAME`, which stores the digests, is missing or corrupt.
    """
    with suppress(OSError, ValueError, AttributeError):
        return dict(json.loads((directory / _DIGESTS_FILE_NAME).read_bytes()).items())
    return {}


def _find_unmodified_files(directory: Path, recorded_digests: Mapping[str, str]) -> set[str]:
    """Return the keys of `recorded_digests` whose files still have the recorded SHA-256 digest.

    The keys are paths relative to `directory`. A path that resolves to a location outside
    `directory` is omitted. The set is empty if a path is invalid or a file cannot be read.
    """
    with suppress(OSError, ValueError):
        return {
            name
            for name, digest in recorded_digests.items()
            if (directory / name).resolve().is_relative_to(directory.resolve())
            and (directory / name).is_file()
            and hash_file(directory / name) == digest
        }
    return set()


def _replace_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, which maps relative paths to contents, into `directory`.

    A file that the previous call wrote is deleted if it is not in `files` and was not edited. The
    new files' digests are recorded in `_DIGESTS_FILE_NAME`. Raises `InputError`, before writing
    anything, if the call would change a file that was edited or that has no recorded digest.
    """
    recorded_digests = _read_recorded_digests(directory)
    unmodified_names = _find_unmodified_files(directory, recorded_digests)
    for name, content in files.items():
        path = directory / name
        if name not in unmodified_names and path.exists() and path.read_bytes() != content:
            if name in recorded_digests:
                reason = "the file was edited after `rocflow paper` wrote it"
            else:
                reason = (
                    f"the file is not listed in {directory / _DIGESTS_FILE_NAME}, the record of the"
                    " files that `rocflow paper` wrote"
                )
            raise InputError(
                f"cannot overwrite {path}: {reason}.\n"
                "Move or delete the file, or pass another output directory."
            )
    for name, content in files.items():
        write_if_changed(directory / name, content)
    for name in unmodified_names - files.keys():
        (directory / name).unlink()
        with suppress(OSError):  # the directory is not empty
            (directory / name).parent.rmdir()
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    write_if_changed(directory / _DIGESTS_FILE_NAME, json.dumps(digests, indent=1).encode())
