"""CSV serialisation of tables, and the escaping of formulas."""

import io
import re

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from rocflow.store.csv_tables import read_table, serialize_table

CELL_TEXT = st.text("=+-@'\",\t\r\n 1.e猫")


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(CELL_TEXT, st.floats())))
def test_table_round_trips_and_contains_no_formula(tmp_path_factory, rows):
    table = {
        "class": np.array([text for text, _ in rows], object),
        "value": np.array([value for _, value in rows]),
    }
    path = tmp_path_factory.mktemp("table") / "table.csv"
    path.write_bytes(serialize_table(table))

    np.testing.assert_equal(read_table(path, ["class"]), table)
    for cell in pd.read_csv(path, dtype=str, keep_default_na=False)["class"]:
        assert not re.match("[-+=@\t\r]", cell) or np.isreal(float(cell))


def test_negative_label_is_not_escaped():
    table = {"class": np.array(["-1", "1"], object), "value": np.array([-0.5, np.nan])}
    assert list(pd.read_csv(io.BytesIO(serialize_table(table)))["class"]) == [-1, 1]
