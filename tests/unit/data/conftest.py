"""The `files` fixture, which builds datasets and models in a temporary directory."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from rocflow.config.load import get_type_adapter
from rocflow.config.schema import ArraySource, DatasetConfig, ModelConfig
from rocflow.data.aggregation import aggregate_groups
from rocflow.data.dataset_reader import read_dataset
from rocflow.data.model_scores import build_model_parts, check_model, read_scores


def _validate_section(section_type, keys):
    non_null_keys = {key: value for key, value in keys.items() if value is not None}
    return get_type_adapter(section_type).validate_python([non_null_keys])[0]


class DataFiles:
    """A builder of datasets and models in `directory`. An array value is saved as a .npy file."""

    def __init__(self, directory):
        self.directory = directory

    def write_file(self, name, content):
        path = self.directory / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    def write_table(self, frame, name="table.csv"):
        return self.write_file(name, frame.to_csv(index=False))

    def save_array(self, name, values):
        np.save(self.directory / name, values)
        return ArraySource(file=self.directory / name)

    def _save_arrays(self, value, name):
        """Return `value` with each array in it replaced by the path of a saved copy."""
        if isinstance(value, np.ndarray):
            return str(self.save_array(f"{name}.npy", value).file)
        if isinstance(value, dict):
            return {key: self._save_arrays(item, f"{name}.{key}") for key, item in value.items()}
        return value

    def build_dataset_config(self, y, split="none", **keys):
        return _validate_section(
            DatasetConfig, self._save_arrays({"y": y, "split": split, **keys}, "d")
        )

    def load_dataset(self, y, split="none", **keys):
        return read_dataset("d", self.build_dataset_config(y, split, **keys))

    def load_split(self, y, split="none", **keys):
        return self.load_dataset(y, split, **keys).get_split()

    def build_model_config(self, **keys):
        return _validate_section(ModelConfig, self._save_arrays(keys, "m"))

    def build_parts(self, data, scores, seed=None, **keys):
        """Return a `scores` model's parts and findings, built by the same steps as in a run."""
        model = self.build_model_config(scores=scores, **keys)
        check_model("m", model, data)
        raw_scores = [read_scores("m", model, data, data.get_split(fold)) for fold in data.folds]
        raw_scores = [replace(raw, id=raw.id._replace(seed=seed)) for raw in raw_scores]
        parts, findings = build_model_parts("m", model, data, raw_scores, data.case_digests)
        return aggregate_groups(parts, data), findings

    def read_scores(self, y, scores, model=None, **keys):
        """Return the label names, the scores in class order, the layout and the row indices."""
        data = self.load_dataset(y, **keys)
        (part,), _ = self.build_parts(data, scores, **model or {})
        layout = part.layout
        return SimpleNamespace(
            labels=part.labels
            if part.is_multilabel
            else [layout.classes[code] for code in part.labels],
            scores=part.scores[
                :, [index for index in layout.columns if index is not None]
            ].tolist(),
            layout=layout,
            rows=data.resolve_indices(part.rows),
        )


@pytest.fixture
def files(tmp_path):
    return DataFiles(tmp_path)
