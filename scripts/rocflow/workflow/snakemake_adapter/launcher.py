"""Implements `rocflow run`, which runs Snakemake with the bundled Snakefile and profiles."""

import argparse
import gc
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from rocflow.bundle import BUNDLE_DIRECTORY, CACHE_DIRECTORY, SNAKEFILE
from rocflow.workflow.pass_marker import (
    find_results_directory,
    remove_pass_marker,
    restore_pass_marker,
)

# Passes --configfile around Snakemake, which would parse it first and give less helpful errors.
CONFIG_PATH_VARIABLE = "ROCFLOW_CONFIG"
# With only these options, Snakemake executes jobs in the working directory. With any other, such
# as --dry-run or --directory, the Snakefile decides whether to remove `results/passed`.
_EXECUTING_OPTION = re.compile(
    r"-[cj]\d*|-[FRUkp]|--(cores|jobs|local-cores|forceall|forcerun|until|keep-going|retries"
    r"|(default-|set-)?resources|set-threads|latency-wait|sdm|software-deployment-method|use-conda"
    r"|printshellcmds|quiet|verbose|seconds-between-status-checks|slurm-[a-z-]+)(=.*)?"
)


def launch_workflow(arguments: Sequence[str]) -> None:
    """Run Snakemake with the command-line `arguments`, and exit with status 0, or 1 on failure.

    If every option matches `_EXECUTING_OPTION`, which excludes options such as `--dry-run`, the
    file `results/passed` is removed before Snakemake starts and again after a failure. If the
    user's home directory is not writable, `XDG_CACHE_HOME` and `MPLCONFIGDIR` default to paths in
    `.rocflow/home`.
    """
    parser = argparse.ArgumentParser(prog="rocflow run", add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", type=Path, nargs="+", action="extend")
    parser.add_argument("--profile", action="append", default=[])
    options, snakemake_arguments = parser.parse_known_args(arguments)
    config_paths = options.configfile or []

    results_directory = None
    flags = [argument for argument in snakemake_arguments if argument.startswith("-")]
    if all(_EXECUTING_OPTION.fullmatch(flag) for flag in flags):
        config_path = config_paths[0] if config_paths else Path("config.yaml")
        results_directory = find_results_directory(config_path)
        remove_pass_marker(results_directory)
    if config_paths:
        os.environ[CONFIG_PATH_VARIABLE] = "\n".join(str(path.absolute()) for path in config_paths)
    if not os.access(Path.home(), os.W_OK):  # Snakemake, Numba and matplotlib all keep caches there
        home_directory = CACHE_DIRECTORY.absolute() / "home"
        os.environ.setdefault("XDG_CACHE_HOME", str(home_directory))
        os.environ.setdefault("MPLCONFIGDIR", str(home_directory / "matplotlib"))

    is_successful = False
    try:
        is_successful = _run_snakemake(options.profile, snakemake_arguments, results_directory)
    finally:
        if results_directory and not is_successful:
            remove_pass_marker(results_directory)
    sys.exit(0 if is_successful else 1)


def _run_snakemake(
    profiles: Sequence[str], arguments: Sequence[str], results_directory: Path | None
) -> bool:
    """Run Snakemake in this process with rocflow's Snakefile, and return whether the run succeeded.

    `profiles` are the values of `--profile`, and `arguments` are the other command-line arguments.
    A local run uses all cores by default. `results_directory` is the directory from which the
    caller removed the file `passed`, or None if the caller did not. A dry run restores that file.
    An OSError propagates, and any other exception is printed.
    """
    gc.disable()  # imports create many objects and no garbage
    from snakemake.cli import args_to_api, parse_args
    from snakemake.exceptions import print_exception

    from rocflow.parallel import get_cpu_count
    from rocflow.workflow.snakemake_adapter.log_filters import summarize_system_errors

    gc.freeze()
    gc.enable()
    summarize_system_errors()
    bundled_arguments = [
        "--snakefile",
        SNAKEFILE,
        "--workflow-profile",
        str(BUNDLE_DIRECTORY / "profiles" / "default"),
    ]
    default_profile = os.environ.get("SNAKEMAKE_PROFILE")
    if default_profile:
        os.environ["SNAKEMAKE_PROFILE"] = _resolve_profile(default_profile)
    for name in profiles:
        bundled_arguments += ["--profile", _resolve_profile(name)]
    try:
        parser, options = parse_args([*bundled_arguments, *arguments])
        if options.cores is None and options.jobs is None and options.executor in (None, "local"):
            options.cores = get_cpu_count()
        if results_directory and options.dryrun:  # a profile has set --dry-run
            restore_pass_marker(results_directory)
        return bool(args_to_api(options, parser))
    except OSError:
        raise  # `cli.main` prints it without a traceback
    except Exception as error:
        print_exception(error)
        return False


def _resolve_profile(name: str) -> str:
    """Return the directory of the Snakemake profile `name` that ships with rocflow.

    Return `name` unchanged if the user has a profile with that name, or if rocflow has no such
    profile.
    """
    from snakemake.cli import get_profile_dir

    bundled_directory = BUNDLE_DIRECTORY / "profiles" / Path(name).name
    if bundled_directory.is_dir() and not get_profile_dir(name):
        return str(bundled_directory)
    return name
