"""Writing of report.html and each dataset's roc.png, skipped if they are up to date."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING

from rocflow.analysis.run_summary import RunSummary
from rocflow.cache import read_cache_file, write_cached_json
from rocflow.hashing import hash_file, hash_json, hash_package_source
from rocflow.io.atomic import write_if_changed
from rocflow.store.repository import ResultsRepository

if TYPE_CHECKING:
    from rocflow.io.rows import RowSource


def write_report(
    repository: ResultsRepository,
    summary: RunSummary,
    inputs: Mapping[tuple[str, str], RowSource],
    example_count: int,
    cache_directory: Path,
) -> None:
    """Write report.html and each dataset's roc.png into `repository`, unless they are up to date.

    The roc.png of a dataset whose models all failed is deleted. `inputs` maps (dataset name, model
    name) to the model's input rows. If those rows are images or texts, the model gets a gallery of
    up to `example_count` misclassified rows. The file report.json in `cache_directory` stores the
    cache key and the file digests that show whether the files are up to date.
    """
    # Exclude what differs between equal runs: the repr of metric functions, and the log's length.
    summary_text = repr(replace(summary, metrics={}, log_entry_count=0))
    metric_properties = [
        (metric.name, metric.label, metric.better) for metric in summary.metrics.values()
    ]
    cache_key = hash_json(
        [
            summary_text,
            metric_properties,
            sorted(inputs) if example_count else [],
            example_count,
            hash_package_source(),
        ]
    )
    record_path = cache_directory / "report.json"
    if _is_report_current(record_path, cache_key, repository.root_directory):
        return

    # Imported lazily: matplotlib takes longer to import than the rest of a run with no changes.
    from rocflow.report.html_renderer import render_report

    files = render_report(summary, inputs, example_count)
    for name, content in files.items():
        write_if_changed(repository.root_directory / name, content)
    # If all of a dataset's models failed, its previous plot is stale.
    plot_names = {f"{result.dataset}/roc.png" for result in summary.model_results}
    for plot_name in plot_names - files.keys():
        (repository.root_directory / plot_name).unlink(missing_ok=True)
    file_digests = {name: hash_file(repository.root_directory / name) for name in files}
    write_cached_json(record_path, {"key": cache_key, "files": file_digests})


def _is_report_current(record_path: Path, cache_key: str, results_directory: Path) -> bool:
    """Return whether the report files in `results_directory` are up to date.

    The JSON file `record_path` holds the cache key and the file digests of the last report. The
    result is True if that key equals `cache_key` and every listed file still has its digest. The
    result is False if `record_path` is missing or corrupt, or if a listed file is missing.
    """

    def check_record(file: IO[bytes]) -> bool:
        record = json.load(file)
        file_digests = {name: hash_file(results_directory / name) for name in record["files"]}
        return bool(record == {"key": cache_key, "files": file_digests})

    # A missing report file raises OSError, which is also a cache miss.
    return bool(read_cache_file(record_path, check_record))
