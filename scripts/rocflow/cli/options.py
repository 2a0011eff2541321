"""Handling of the `--results` and `--configfile` options that most commands share."""

from argparse import Namespace

from rocflow.config.load import load_store_config
from rocflow.store.repository import ResultsRepository


def open_repository(options: Namespace) -> ResultsRepository:
    """Return the `ResultsRepository` for the directory `options.results`.

    If `options.results` is None, the directory is read from the config file `options.configfile`
    (by default config.yaml). Raises `InputError` if the directory holds no results.
    """
    repository = ResultsRepository(options.results or load_store_config(options.configfile).results)
    repository.require_results()
    return repository
