"""Records the training rows of each exported model, so that evaluating on them is detected."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from rocflow.io.atomic import write_atomically
from rocflow.records import IntArray
from rocflow.store.repository import ResultsRepository


@dataclass(frozen=True)
class TrainingRecord:
    """The rows that an exported model file was fitted on. The field names are keys of an .npz."""

    x_digest: str  # of the complete input data that `rows` indexes
    rows: IntArray  # the indices of the training rows
    columns: tuple[str, ...]  # the input column names, if the input is a table with a header
    cases: IntArray  # a 64-bit digest of the input values of each of `rows`


def save_training_record(
    repository: ResultsRepository, file_sha256: str, record: TrainingRecord
) -> None:
    """Write `record`, the training rows of an exported model, to `.exports/` in `repository`.

    The record's file is named after `file_sha256`, the SHA-256 of the exported model file.
    """
    record_path = _get_record_path(repository, file_sha256)
    with write_atomically(record_path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, **asdict(record))


def load_training_record(repository: ResultsRepository, file_sha256: str) -> TrainingRecord | None:
    """Return the training record of the exported file whose SHA-256 is `file_sha256`.

    Returns None if no such file was exported from `repository`.
    """
    record_path = _get_record_path(repository, file_sha256)
    if not record_path.exists():
        return None
    with np.load(record_path) as arrays:
        return TrainingRecord(
            x_digest=str(arrays["x_digest"]),
            rows=arrays["rows"],
            columns=tuple(arrays["columns"].tolist()),
            cases=arrays["cases"],
        )


def _get_record_path(repository: ResultsRepository, file_sha256: str) -> Path:
    return repository.root_directory / ".exports" / f"{file_sha256}.npz"
