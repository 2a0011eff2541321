"""Tests of row digests, and of the detection of validation rows that duplicate training rows."""

import hashlib

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.datasets import load_breast_cancer, load_digits, load_iris
from sklearn.model_selection import KFold

from rocflow.config.schema import ArrayConfig
from rocflow.data.duplicates import compute_case_digests, find_duplicates
from rocflow.hashing import hash_file
from rocflow.io.row_digests import hash_ids
from rocflow.io.sources import open_rows

CANCER_FEATURES = load_breast_cancer(as_frame=True).data[:300]


@pytest.fixture
def open_saved_rows(save_source):
    def save_and_open(values, name="x.csv"):
        is_table = isinstance(values, pd.DataFrame)
        return open_rows(save_source(values.to_csv(index=False) if is_table else values, name))

    return save_and_open


@pytest.fixture
def find_duplicate_rows(open_saved_rows):
    def find_duplicate_indices(validation, training):
        x = open_saved_rows(validation)
        train = open_saved_rows(training, "train.csv")
        [result] = find_duplicates(x, train, [(np.arange(len(x))[::-1], np.arange(len(train)))])
        assert [finding.check for finding in result.findings] == ["duplicate-rows"] * bool(
            result.duplicate_mask.any()
        )
        return np.flatnonzero(result.duplicate_mask[::-1]).tolist()

    return find_duplicate_indices


@pytest.mark.parametrize(
    ("shape", "axes"), [((12, 12), (0, 1)), ((9, 9, 3), (0, 1)), ((3, 16, 16), (1, 2))]
)
@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_flipped_and_rotated_images_are_duplicates(find_duplicate_rows, shape, axes, dtype):
    images = np.random.default_rng(0).integers(256, size=(70, *shape)).astype(dtype)
    validation = images[:10]
    training = images[10:]
    for row in range(9):
        image = np.flip(training[row], axes[0]) if row > 3 else training[row]
        validation[row] = np.rot90(image, row, axes)
    validation[8].flat[7] = 255 - validation[8].flat[7]
    assert find_duplicate_rows(validation, training) == list(range(8))


def test_non_square_duplicates_are_detected_across_dtypes(find_duplicate_rows):
    images = np.random.default_rng(0).integers(256, size=(40, 10, 14, 1), dtype=np.uint8)
    assert find_duplicate_rows(images[:3, ::-1].astype(np.float32), images[1:]) == [1, 2]


@pytest.mark.parametrize("x", [load_digits().images, load_digits().data, load_breast_cancer().data])
def test_real_data_reports_only_copied_rows(find_duplicate_rows, x):
    assert find_duplicate_rows(x[:150], x[150:]) == []
    assert find_duplicate_rows(x[:150], x[100:]) == list(range(100, 150))


def test_coincidentally_equal_rows_are_not_duplicates(find_duplicate_rows):
    rng = np.random.default_rng(0)
    one_hot = np.hstack([np.eye(5)[rng.integers(5, size=3000)] for _ in range(6)])
    lookup_table_rows = rng.random((20, 30))[rng.integers(20, size=3000)]
    single_pixel_images = np.eye(256, dtype=np.uint8)[rng.integers(256, size=3000)].reshape(
        -1, 16, 16
    )
    partly_blank_images = rng.integers(256, size=(3000, 8, 8)) * (rng.random((3000, 1, 1)) > 0.01)
    rare_flags = rng.random((3000, 200)) < 0.005
    for x in (
        load_iris().data[::-1],
        one_hot,
        lookup_table_rows,
        single_pixel_images,
        partly_blank_images,
        rare_flags,
    ):
        validation_count = len(x) // 5
        assert any(
            (row == x[validation_count:]).reshape(len(x) - validation_count, -1).all(1).any()
            for row in x[:validation_count]
        )
        assert find_duplicate_rows(x[:validation_count], x[validation_count:]) == []


@pytest.mark.parametrize("column_count", [12, 30])
def test_duplicates_are_detected_with_text_and_missing_cells(find_duplicate_rows, column_count):
    table = CANCER_FEATURES.iloc[:, :column_count].assign(site=["north", "south", None] * 100)
    table.iloc[::7, 2] = np.nan
    assert find_duplicate_rows(table[:100], table[100:]) == []
    assert find_duplicate_rows(table[:100], table[90:]) == list(range(90, 100))
    assert find_duplicate_rows(table[:100], table[90:].assign(site="east")) == []
    assert find_duplicate_rows(*(part.to_numpy() for part in (table[:100], table[90:]))) == list(
        range(90, 100)
    )


def test_id_column_does_not_hide_duplicates(find_duplicate_rows):
    integer_ids = np.arange(1000, 1310)
    for ids in integer_ids, np.char.add("case", integer_ids.astype(str)):
        result = find_duplicate_rows(
            CANCER_FEATURES[:100].assign(case=ids[:100]),
            CANCER_FEATURES[90:].assign(case=ids[100:]),
        )
        assert result == list(range(90, 100))


def test_rows_with_different_text_are_not_duplicates(find_duplicate_rows):
    notes = [
        f"Visit {index}: the patient feels better than at the last visit." for index in range(310)
    ]
    assert (
        find_duplicate_rows(
            CANCER_FEATURES[:100].assign(note=notes[:100]),
            CANCER_FEATURES[90:].assign(note=notes[100:]),
        )
        == []
    )


def test_only_long_equal_texts_are_duplicates(find_duplicate_rows):
    texts = [
        f"Review {index}: the soup was cold, and we waited for an hour." for index in range(99)
    ]
    texts[0] = texts[-1] = "Thanks!"
    for inputs in pd.DataFrame({"text": texts}), np.array(texts):
        assert find_duplicate_rows(inputs[:30], inputs[27:]) == [27, 28, 29]


def test_all_folds_are_checked_in_two_passes(open_saved_rows, monkeypatch):
    values = CANCER_FEATURES.to_numpy()[np.r_[:300, 0:60:3]]
    x = open_saved_rows(values)
    batch_sizes = []
    take_rows = x.take_rows

    def record_and_take_rows(row_indices):
        batch_sizes.append(len(row_indices))
        return take_rows(row_indices)

    monkeypatch.setattr(x, "take_rows", record_and_take_rows)
    folds = [(rows, train) for train, rows in KFold(10, shuffle=True, random_state=0).split(values)]
    for (rows, train), result in zip(folds, find_duplicates(x, x, folds), strict=True):
        expected = [(row == values[train]).all(axis=1).any() for row in values[rows]]
        assert result.duplicate_mask.tolist() == expected
    assert (
        sum(batch_sizes) <= 2 * len(values) + 40
    )  # all rows, a sample of at most all, and the copies


def test_duplicate_image_finding_names_the_files(tmp_path):
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(12, 20, 30, 3), dtype=np.uint8)
    pixels_16_bit = rng.integers(2**16, size=(9, 9), dtype=np.uint16)
    shuffled = rng.permutation(pixels[8].reshape(-1, 3)).reshape(20, 30, 3)
    blank = np.zeros((20, 20), np.uint8)
    pixels_by_name = {
        f"train/{index}.png": image_pixels
        for index, image_pixels in enumerate([*pixels[4:], pixels_16_bit, blank])
    }
    validation = [pixels[0], pixels[4], np.rot90(pixels[5]), pixels_16_bit[::-1], shuffled, blank]
    pixels_by_name |= {
        f"new/{index}.tif": image_pixels for index, image_pixels in enumerate(validation)
    }
    for name, image_pixels in pixels_by_name.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(image_pixels).save(tmp_path / name)
    x = open_rows(ArrayConfig(images=tmp_path))
    [result] = find_duplicates(x, x, [(np.arange(6), np.arange(6, 16))])
    assert np.flatnonzero(result.duplicate_mask).tolist() == [1, 2, 3]
    assert "(2 of them flipped or rotated), such as new/1.tif (of train/0.png)" in str(
        result.findings
    )
    file_digests = {file: hash_file(file) for file in x.files}
    case_digests = compute_case_digests(x, np.array([5, 0]))
    assert (
        case_digests.tolist()
        == compute_case_digests(x, np.arange(16), file_digests)[[5, 0]].tolist()
    )
    assert case_digests[0] != case_digests[1]


def test_case_digest_depends_on_values_and_not_on_position(open_saved_rows):
    def compute_digests(values):
        return compute_case_digests(open_saved_rows(values), np.arange(len(values))[::-1])[
            ::-1
        ].tolist()

    table = CANCER_FEATURES.assign(site=["north", "south", None] * 100)
    for values in table, CANCER_FEATURES, np.tile(CANCER_FEATURES, 10):
        assert len(set(compute_digests(values))) == 300
        assert compute_digests(values[200:][::-1]) == compute_digests(values)[200:][::-1]
    assert compute_digests(CANCER_FEATURES) == compute_digests(CANCER_FEATURES.to_numpy())
    assert compute_digests(np.array([[1, 0], [0, 1]], np.uint8)) == compute_digests(
        np.array([[1, -0.0], [0, 1]])
    )


def test_row_digests_match_their_definitions(open_saved_rows):
    """Stored versions contain these digests, so their values must never change."""

    def hash_bytes(content):
        return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")

    def hash_word(word, column_number):
        z = (word + column_number * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    assert hash_ids(np.array([7, "7", 7.0], object)).tolist() == [hash_bytes(b"7")] * 3
    table = open_saved_rows(pd.DataFrame({"n": [1.0, 2.5], "t": ["é", "b"]}))
    row = np.array([0])
    expected = hash_word(0x3FF0000000000000, 1) + hash_word(hash_bytes("é".encode()), 2)
    assert compute_case_digests(table, row)[0] == expected % 2**64
    assert compute_case_digests(open_saved_rows(np.zeros((1, 257), np.uint8)), row)[
        0
    ] == hash_bytes(bytes(257))
