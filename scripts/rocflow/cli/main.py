"""Argument parsing and dispatch for the `rocflow` command.

Each command's module is imported only when the command runs, which keeps start-up fast.
"""

import argparse
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, override

from rocflow import __version__
from rocflow.errors import InputError, describe_error, format_error

_VERSION_REFERENCE_HELP = (
    "[DATASET/]MODEL[@VERSION], where VERSION is a unique prefix, latest or previous"
)


class _ArgumentParser(argparse.ArgumentParser):
    """An argument parser that prints usage errors in the format of rocflow's other errors."""

    @override
    def error(self, message: str) -> NoReturn:
        self.exit(2, format_error(f"{message}.\nSee {self.prog} --help.") + "\n")


def _build_parser() -> argparse.ArgumentParser:
    """Build the argument parser, with a subparser for each command."""
    parser = _ArgumentParser(
        prog="rocflow", description="Versioned ROC results for trained classifiers."
    )
    parser.add_argument("--version", action="version", version=f"rocflow {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, reads_results: bool = True) -> argparse.ArgumentParser:
        subparser = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if reads_results:
            subparser.add_argument(
                "--configfile",
                type=Path,
                metavar="FILE",
                help="config file to read (default: config.yaml)",
            )
            subparser.add_argument(
                "--results",
                type=Path,
                metavar="DIR",
                help="results directory (default: from the config file)",
            )
        return subparser

    run = add_command("run", "evaluate everything in config.yaml", reads_results=False)
    run.usage = "rocflow run [snakemake options]"
    run.epilog = (
        "Uses all cores by default. Common options: -n, -F, --cores N, --configfile FILE,"
        " --profile slurm, --sdm conda. snakemake --help lists all options."
    )

    init = add_command(
        "init", "write the example, or a config for your own files", reads_results=False
    )
    init.add_argument("directory", nargs="?", type=Path, default=Path(), metavar="DIR")
    inputs = init.add_mutually_exclusive_group()
    inputs.add_argument("--x", type=Path, metavar="FILE", help="the inputs, one in each row")
    inputs.add_argument("--table", type=Path, metavar="FILE", help="inputs and labels in one table")
    inputs.add_argument("--images", type=Path, metavar="DIR", help="a subdirectory for each class")
    init.add_argument("--y", metavar="FILE", help="the labels; with --table, their column")
    init.add_argument(
        "--model",
        type=Path,
        metavar="FILE",
        nargs="+",
        action="extend",
        default=[],
        help="trained models, or arrays of scores",
    )

    history = add_command("history", "list versions, newest first, with what changed in each")
    history.add_argument("model", nargs="?", metavar="MODEL", help="[DATASET/]MODEL, or a series")
    history.add_argument(
        "--where",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="only versions with this value in meta or params; may be repeated",
    )
    history.add_argument("--csv", action="store_true", help="print every column, as CSV")

    diff = add_command("diff", "show changed inputs, changed metrics and the paired test")
    diff.add_argument("old", metavar="A", help=_VERSION_REFERENCE_HELP)
    diff.add_argument("new", metavar="B")

    note = add_command("note", "record a note about a version")
    note.add_argument("model", metavar="MODEL", help=_VERSION_REFERENCE_HELP)
    note.add_argument("text", metavar="TEXT")

    accept = add_command("accept", "make gates ignore a model's versions before this one")
    accept.add_argument("model", metavar="MODEL", help=_VERSION_REFERENCE_HELP)

    export = add_command(
        "export", "write a fitted estimator as a .joblib file", reads_results=False
    )
    export.add_argument(
        "--configfile", type=Path, metavar="FILE", help="config file to read (default: config.yaml)"
    )
    export.add_argument("model", metavar="MODEL", help="[DATASET/]MODEL")
    export.add_argument("file", type=Path, metavar="FILE")

    add_command("report", "write the summary files and the page from the stored results")

    paper = add_command("paper", "write tables, figures and a methods paragraph for a paper")
    paper.add_argument("directory", type=Path, metavar="DIR")

    add_command("verify", "check every stored version against its manifest")

    prune = add_command("prune", "delete the cache and, optionally, stored versions")
    prune.add_argument(
        "versions",
        nargs="*",
        metavar="MODEL@VERSION",
        help="remove these too, even a latest or best one",
    )
    prune.add_argument(
        "--keep",
        type=int,
        metavar="N",
        help="keep only each model's N newest versions, its latest and its best",
    )
    prune.add_argument("--yes", action="store_true", help="delete; without it, only list")

    add_command("step", "run one job of the workflow, as its rules do", reads_results=False)
    return parser


def _run_init(options: Namespace) -> None:
    from rocflow.cli.init import run_init

    run_init(options)


def _run_history(options: Namespace) -> None:
    from rocflow.cli.history import run_history

    run_history(options)


def _run_diff(options: Namespace) -> None:
    from rocflow.cli.diff import run_diff

    run_diff(options)


def _run_note(options: Namespace) -> None:
    from rocflow.cli.log_commands import run_note

    run_note(options)


def _run_accept(options: Namespace) -> None:
    from rocflow.cli.log_commands import run_accept

    run_accept(options)


def _run_export(options: Namespace) -> None:
    from rocflow.config.load import DEFAULT_CONFIG_PATH
    from rocflow.workflow.export import export_model

    export_model(options.configfile or DEFAULT_CONFIG_PATH, options.model, options.file)


def _run_report(options: Namespace) -> None:
    from rocflow.cli.report_commands import run_report

    run_report(options)


def _run_paper(options: Namespace) -> None:
    from rocflow.cli.report_commands import run_paper

    run_paper(options)


def _run_verify(options: Namespace) -> None:
    from rocflow.cli.verify import run_verify

    run_verify(options)


def _run_prune(options: Namespace) -> None:
    from rocflow.cli.prune import run_prune

    run_prune(options)


# `run` and `step` are not listed, because their arguments are passed on without parsing.
_COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "init": _run_init,
    "history": _run_history,
    "diff": _run_diff,
    "note": _run_note,
    "accept": _run_accept,
    "export": _run_export,
    "report": _run_report,
    "paper": _run_paper,
    "verify": _run_verify,
    "prune": _run_prune,
}


def _dispatch_command(arguments: list[str]) -> None:
    """Run the rocflow command that the first of the command-line `arguments` names.

    `run` passes the remaining arguments to the Snakemake launcher, unless they include `-h` or
    `--help`. `step` passes them to `workflow.steps.main`, and exits with the returned status. Any
    other command line is parsed by argparse. The default SIGPIPE handler is then restored, so that
    the process exits silently if its output pipe is closed.
    """
    command, *command_arguments = arguments or [""]
    if command == "run" and "-h" not in command_arguments and "--help" not in command_arguments:
        from rocflow.workflow.snakemake_adapter.launcher import launch_workflow

        launch_workflow(command_arguments)
    elif command == "step":
        from rocflow.workflow import steps

        sys.exit(steps.main(command_arguments))
    else:
        options = _build_parser().parse_args(arguments)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # exit silently when piped into head
        _COMMANDS[options.command](options)


def main() -> None:
    """Run the `rocflow` command line with the arguments in `sys.argv`.

    An `InputError` or `OSError` is printed without a traceback and gives exit status 1. A
    `KeyboardInterrupt` gives exit status 130.
    """
    try:
        _dispatch_command(sys.argv[1:])
    except (InputError, OSError) as error:
        sys.exit(format_error(describe_error(error)))
    except KeyboardInterrupt:
        sys.exit(130)
