"""The commands that render the stored results: `rocflow report` and `rocflow paper`."""

from argparse import Namespace

from rocflow.analysis.finalization import load_run_summary
from rocflow.analysis.summary_files import write_summary_files
from rocflow.bundle import CACHE_DIRECTORY
from rocflow.cli.options import open_repository
from rocflow.console import print_line
from rocflow.report.page import write_report
from rocflow.terminal import format_run_summary


def run_report(options: Namespace) -> None:
    """Write the summary files and report.html from the stored results, and print the summary.

    No model is evaluated, and the report has no gallery of misclassified rows. Raises `InputError`
    if the results directory holds no results.
    """
    repository = open_repository(options)
    summary = load_run_summary(repository, CACHE_DIRECTORY)
    write_summary_files(repository, summary)
    write_report(repository, summary, inputs={}, example_count=0, cache_directory=CACHE_DIRECTORY)
    report_path = repository.root_directory / "report.html"
    print_line(f"{format_run_summary(summary)}\n\nWrote {report_path}.")


def run_paper(options: Namespace) -> None:
    """Write tables, figures and a methods section for an article into `options.directory`.

    The files are generated from the stored results. Raises `InputError` if there are no results, or
    if `write_paper` refuses to overwrite a file.
    """
    # Imported lazily: `rocflow report` does not need matplotlib if the report is up to date.
    from rocflow.report.paper import write_paper

    summary = load_run_summary(open_repository(options), CACHE_DIRECTORY)
    paths = write_paper(summary, options.directory)
    print_line(f"Wrote {len(paths):,} files to {options.directory}.")
