"""Implements `rocflow.load`, which reads stored versions and their history."""

import os
from pathlib import Path

import pandas as pd

from rocflow.api.result import Result
from rocflow.figures.thresholds import merge_part_thresholds
from rocflow.store.history_table import build_history_table, load_full_history
from rocflow.store.log_records import HistoryEntry, VersionKey
from rocflow.store.repository import ResultsRepository
from rocflow.store.version_lookup import resolve_reference


class Store:
    """Read-only access to the stored versions in a results directory; see `rocflow.load`.

    The directory is read on every access, so versions that are stored later are included.

    Attributes
    ----------
    path : Path
        The absolute path of the results directory.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def history(self) -> pd.DataFrame:
        """The table of all stored versions, oldest first.

        Returns
        -------
        DataFrame
            A row for each version, with its headline metrics, `meta` and `params`. The columns are
            those of `rocflow history --csv`.
        """
        repository = ResultsRepository(self.path)
        first_entries: dict[VersionKey, HistoryEntry] = {}
        for entry in load_full_history(repository):
            first_entries.setdefault(entry.key, entry)
        table = pd.DataFrame(build_history_table(repository, list(first_entries.values())))
        return table.assign(time=pd.to_datetime(table.time, utc=True))

    def get(self, name: str) -> Result:
        """Load the metrics, curves and findings of the stored version `name`.

        Parameters
        ----------
        name : str
            A reference of the form [DATASET/]MODEL[@VERSION]. VERSION is a unique prefix of a
            version id, `previous`, or `latest`, which is the default. DATASET may be omitted if
            the model is in only one dataset.

        Returns
        -------
        Result
            The version's tables, as `rocflow.evaluate` returns them.

        Raises
        ------
        InputError
            If `name` does not identify one stored version, or that version is damaged.
        """
        repository = ResultsRepository(self.path)
        version = repository.open_version(resolve_reference(repository, str(name)))
        tables = {table_name: version.load_table(table_name) for table_name in version.table_names}
        manifest = version.manifest
        layout = merge_part_thresholds(
            manifest.layout, (part.thresholds for part in manifest.parts)
        )
        return Result(tables, layout, version.get_settings().confidence, version.name)

    def __repr__(self) -> str:
        return f"rocflow.load({str(self.path)!r})"


def load(results: str | os.PathLike[str] = "results") -> Store:
    """Open a results directory that this or an earlier release of rocflow wrote.

    Parameters
    ----------
    results : str or path-like, default "results"
        The results directory.

    Returns
    -------
    Store
        `Store.history` lists the stored versions, and `Store.get` loads a version by name.

    Raises
    ------
    InputError
        If the directory contains no results.
    """
    path = Path(results).expanduser().absolute()
    ResultsRepository(path).require_results()
    return Store(path)
