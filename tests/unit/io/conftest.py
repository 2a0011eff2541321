import numpy as np
import pytest

from rocflow.config.schema import ArraySource


@pytest.fixture
def save_source(tmp_path):
    """Return a function that saves a string, bytes or an array, and returns its `ArraySource`."""

    def save_content(content, name="t.csv", **keys):
        if isinstance(content, np.ndarray):
            name = name.replace(".csv", ".npy")
            np.save(tmp_path / name, content)
        elif isinstance(content, bytes):
            (tmp_path / name).write_bytes(content)
        else:
            (tmp_path / name).write_bytes(content.encode())
        return ArraySource(file=tmp_path / name, **keys)

    return save_content
