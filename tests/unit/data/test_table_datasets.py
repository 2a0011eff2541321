"""Datasets from one table, with unknown labels, weights and slices."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from rocflow.data.dataset_sources import list_dataset_files
from rocflow.data.model_scores import check_model, compute_scores_digest, open_inputs
from rocflow.data.slices import encode_slice
from rocflow.io.array import InputArray

INPUTS = Path(__file__).parents[2] / "fixtures/inputs"
WORDS = ["see", "win", "call", "pick", "thank", "bill", "miss", "love"]
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "case": [f"c{row}" for row in range(60)],
        "age": np.where(np.arange(60) % 9 == 0, np.nan, RNG.integers(20, 90, 60)),
        "sex": RNG.choice(["f", "m"], 60),
        "patient": np.arange(60) // 3,
        "view": RNG.choice(["front", "side"], 60),
        "weight": RNG.uniform(0.5, 2, 60).round(3),
        "risk": RNG.random(60).round(3),
        "ill": RNG.integers(2, size=60),
    }
)


def test_default_inputs_are_unused_columns(files):
    data = files.load_dataset(
        "ill",
        {"by": "sex", "is": "f"},
        table={"file": files.write_table(FRAME.assign(note="x", height=1.5)), "id": "case"},
        groups="patient",
        weights="weight",
        where={"view": "front"},
        exclude=["note"],
        slices={"age": {"column": "age", "bins": 2}},
    )
    data = pickle.loads(pickle.dumps(data))
    assert data.x.header == ("age", "risk", "height")
    assert "age, risk, height" in data.notes[0]
    assert len(set(data.case_digests.tolist())) == 60
    (part,), _ = files.build_parts(data, "risk")
    expected = FRAME.query("view == 'front' and sex == 'f'")
    assert part.rows.tolist() == expected.index.tolist()
    assert part.scores.ravel().tolist() == expected.risk.tolist()
    assert part.weights.tolist() == expected.weight.tolist()
    assert [int(data.group_names[code]) for code in part.groups] == expected.patient.tolist()


def test_probable_id_is_rejected_only_as_default_input(files, assert_input_error):
    table = files.write_table(FRAME)
    data = files.load_dataset("ill", table=table)
    assert_input_error(
        ["case", "probably an id", "exclude"],
        check_model,
        "m",
        files.build_model_config(file="m"),
        data,
    )
    assert len(files.build_parts(data, "risk")[0][0].scores) == 60
    assert open_inputs(files.build_model_config(file="m", x="case"), data).header == ("case",)
    assert files.load_dataset("ill", table=table, x=["case", "age"]).x.header == ("case", "age")


def test_id_detection_uses_filtered_rows(files, assert_input_error):
    views = pd.concat([FRAME.assign(view="front"), FRAME.assign(view="side")])
    data = files.load_dataset("ill", table=files.write_table(views), where={"view": "front"})
    assert_input_error("probably an id", check_model, "m", files.build_model_config(file="m"), data)


@pytest.mark.parametrize("title", ["", "text,\n", "Messages,\n"])
@pytest.mark.parametrize("column", ["kind", "spam"])
def test_text_table_columns_share_one_header(files, title, column):
    rows = "".join(f"{word} you,{'spam' if 'i' in word else 'ham'}\n" for word in WORDS)
    table = files.write_file("t.csv", f"{title}text,{column}\n{rows}")
    data = files.load_dataset(column, table=table, x="text", positive="spam")
    assert data.x.take_rows(np.arange(len(data.x))).tolist() == [f"{word} you" for word in WORDS]
    assert data.labels.codes.tolist() == ["i" in word for word in WORDS]


def test_title_line_may_repeat_column_name(files):
    table = files.write_file(
        "t.csv", "Patient,,ill\n" + FRAME[["age", "risk", "ill"]].to_csv(index=False)
    )
    assert files.load_dataset("ill", table=table).x.header == ("age", "risk")


def test_similar_and_overlong_column_names_are_resolved(files):
    question = "How likely? " * 30 + "(0 to 1)"
    frame = FRAME[["ill", "age", "risk"]].set_axis(["y", "Y", question], axis=1)
    data = files.load_dataset("y", table=files.write_table(frame))
    assert data.x.header == ("Y", question)
    assert len(files.build_parts(data, question)[0][0].scores) == 60


def test_spelling_variant_of_selected_value_is_rejected(files, assert_input_error):
    table = files.write_table(FRAME.assign(part=["test", "train", "Test"] * 20))
    split, expected_texts = {"by": "part", "is": "test", "train": "train"}, ['"Test"', "row 2"]
    assert_input_error(expected_texts, files.load_dataset, "ill", split, table=table)
    assert_input_error(
        expected_texts, files.load_dataset, "ill", table=table, where={"part": "test"}
    )
    assert (
        len(
            files.load_split(
                "ill", split | {"is": ["test", "Test"]}, table=table
            ).validation_indices
        )
        == 40
    )
    assert (
        len(files.load_split("ill", table=table, where={"part": "TRAIN"}).validation_indices) == 20
    )


def test_non_numeric_cell_fails_only_models_that_read_it(files, assert_input_error):
    table = files.write_table(FRAME.assign(level=["<0.5", *np.arange(59) + 0.5]))
    data = files.load_dataset("ill", {"folds": 3, "seed": 0}, table=table, exclude="case")
    assert_input_error(
        ['"<0.5"', "line 2"], check_model, "m", files.build_model_config(estimator="m.M"), data
    )
    assert len(files.build_parts(data, "risk")[0]) == 3
    assert "not checked for duplicate rows" in data.notes[0]


def test_labels_among_inputs_are_rejected(files, assert_input_error):
    table, expected_texts = files.write_table(FRAME), ["labels are among its columns", '"ill"']
    y = {"file": table, "column": "ill"}
    assert_input_error(expected_texts, files.load_dataset, "ill", table=table, x=["age", "ill"])
    assert_input_error(
        expected_texts, files.load_dataset, y, x={"file": table, "columns": ["age", "ILL"]}
    )
    assert_input_error(expected_texts, files.load_dataset, y, x=table)
    assert_input_error(
        expected_texts, files.load_dataset, files.write_table(FRAME[["ill"]], "copy.csv"), x=table
    )
    assert_input_error(
        expected_texts,
        open_inputs,
        files.build_model_config(file="m", x=table),
        files.load_dataset(y),
    )
    shuffled = {"file": files.write_table(FRAME[["case", "ill"]][::-1], "ids.csv"), "id": "case"}
    data = files.load_dataset(shuffled, table={"file": table, "id": "case"})
    assert_input_error(expected_texts, check_model, "m", files.build_model_config(file="m"), data)
    incomplete = FRAME.assign(ill=FRAME.ill.where(FRAME.index > 0))
    copy = files.write_table(incomplete[["ill"]], "copy.csv")
    assert_input_error(
        expected_texts,
        files.load_dataset,
        copy,
        x=files.write_table(incomplete, "gappy.csv"),
        unknown="blank",
    )
    headerless = files.write_file(
        "bare.csv", FRAME[["age", "ill"]].to_csv(index=False, header=False)
    )
    assert_input_error(
        "labels are among", files.load_dataset, {"file": headerless, "column": 1}, x=headerless
    )
    y_path = str(files.save_array("y.npy", FRAME.ill).file)
    assert_input_error("both as `x` and as `y`", files.load_dataset, y_path, x=y_path)
    train_x = {"file": table, "columns": ["age", "ill"]}
    assert_input_error(expected_texts, files.load_dataset, y, {"train": {"x": train_x, "y": y}})


def test_split_applies_only_to_filtered_rows(files):
    frame = FRAME.assign(ill=FRAME.ill.where(FRAME.view == "front"), case=1)
    keys = {"table": files.write_table(frame), "where": {"view": "front"}}
    data = files.load_dataset("ill", {"validation": 0.3, "seed": 4, "stratify": True}, **keys)
    filtered = frame.query("view == 'front'")
    train, validation = train_test_split(
        filtered, test_size=0.3, random_state=4, stratify=filtered.ill
    )
    split = data.get_split()
    assert split.validation_indices.tolist() == validation.index.tolist()
    assert split.train_indices.tolist() == train.index.tolist()
    assert split.train_labels.codes.tolist() == train.ill.tolist()
    (part,), _ = files.build_parts(data, frame.risk.to_numpy())
    assert part.scores.ravel().tolist() == validation.risk.tolist()


@pytest.mark.parametrize(
    ("keys", "expected_texts"),
    [
        ({"y": "il"}, ["datasets.d.y", "did you mean ill"]),
        ({"y": "gone.npy"}, ["datasets.d.y", "does not exist"]),
        ({"exclude": ["agee"]}, ["exclude", "did you mean age"]),
        ({"where": {"view": "frontal"}}, ["where.view", "front, side"]),
        ({"where": {"case": "c1", "patient": 7}}, "no row"),
        ({"weights": "age"}, ["missing", "row 0"]),
        ({"weights": -FRAME.weight.to_numpy()}, "at least 0"),
        ({"weights": np.zeros(60)}, "0 in every"),
        ({"groups": np.zeros(59)}, ["59", "60"]),
        ({"y": np.zeros(59)}, ["59", "60"]),
        ({"unknown": [0, 1]}, "has no known label"),
        ({"slices": {"s": {"column": "sex", "bins": 2}}}, "not a number"),
    ],
)
def test_invalid_table_config_is_rejected(files, assert_input_error, keys, expected_texts):
    assert_input_error(
        expected_texts,
        files.load_dataset,
        **{"y": "ill", "table": files.write_table(FRAME), **keys},
    )


def test_name_of_both_column_and_file_is_rejected(files, assert_input_error, monkeypatch):
    monkeypatch.chdir(files.directory)
    table = files.write_table(FRAME)
    assert list_dataset_files(files.build_dataset_config("ill", table=table)) == {
        "table": Path(table)
    }
    files.write_file("ill", "0\n1\n")
    assert_input_error("both a file and a column", files.load_dataset, "ill", table=table)
    assert files.load_dataset({"column": "ill"}, table=table).row_count == 60


def test_digests_depend_only_on_content(files):
    def compute_digests(frame, name):
        path = files.directory / name
        getattr(frame, f"to_{path.suffix[1:]}")(path, index=False)
        keys = {"groups": "patient", "weights": "weight", "slices": {"sex": "sex"}}
        data = files.load_dataset(
            "ill", {"by": "view", "is": "side"}, table=path, x=["age"], **keys
        )
        return data.digests | {
            "scores": compute_scores_digest(files.build_model_config(scores="risk"), data, {})
        }

    before = compute_digests(FRAME, "a.csv")
    assert compute_digests(FRAME.assign(more=1).iloc[:, ::-1], "b.parquet") == before
    roles = {"ill": "y", "patient": "groups", "weight": "weights", "sex": "slices.sex"}
    for column, role in (roles | {"view": "split", "risk": "scores"}).items():
        changed = FRAME.copy()
        validation_index = changed.index[changed.view == "side"]
        changed.loc[validation_index[0], column] = next(
            value for value in FRAME[column] if value != FRAME.loc[validation_index[0], column]
        )
        after = compute_digests(changed, f"{column}.csv")
        differing = {key for key in before if after[key] != before[key]}
        assert differing == {role} or (role == "split" and role in differing)


def test_ignore_index_requires_unknown_key(files, assert_input_error):
    y, scores = (np.load(INPUTS / f"ignore-100/{name}.npy") for name in ("y", "scores"))
    assert_input_error(["-100", "datasets.d.unknown"], files.read_scores, y, scores)
    assert_input_error(
        ["-100", "datasets.d.unknown"], files.read_scores, y, scores, classes=[0, 1, 2]
    )
    for model_scores in scores, scores[y >= 0]:
        (part,), _ = files.build_parts(files.load_dataset(y, unknown=-100), model_scores)
        actual = roc_auc_score(part.labels, part.scores, multi_class="ovr")
        assert (len(part.rows), actual) == (140, pytest.approx(0.952058, abs=1e-6))


def test_unknown_labels_are_dropped_after_split(files):
    y = RNG.choice([-1, 0, 1], 60)
    split = files.load_split(y, {"validation": 0.5, "seed": 2, "stratify": True}, unknown=-1)
    train, sampled = train_test_split(np.arange(60), test_size=0.5, random_state=2, stratify=y)
    assert split.sampled_indices.tolist() == sampled.tolist()
    assert split.validation_indices.tolist() == sampled[y[sampled] >= 0].tolist()
    assert split.train_indices.tolist() == train[y[train] >= 0].tolist()
    assert (split.labels.classes, split.labels.typed_values) == (("0", "1"), (0, 1))


def test_unknown_labels_may_be_text_or_blank(files, assert_input_error):
    table = files.write_file("y.csv", "y,other\n10,a\n?,a\n2,a\n,a\n10,a\n")
    split = files.load_split("y", table=table, unknown=["?", "blank"])
    assert (split.validation_indices.tolist(), split.labels.classes) == ([0, 2, 4], ("2", "10"))
    assert_input_error(
        ["row 3", "`blank` under datasets.d.unknown"],
        files.load_split,
        "y",
        table=table,
        unknown="?",
    )


def test_blank_multilabel_cells_are_masked(files, assert_input_error):
    y, scores = (str(INPUTS / "unmeasured-labels" / name) for name in ("y.csv", "scores.npy"))
    assert_input_error(
        ["row 1", "`blank` under datasets.d.unknown"], files.load_dataset, y, multilabel=True
    )
    (part,), _ = files.build_parts(files.load_dataset(y, multilabel=True, unknown="blank"), scores)
    actual = [
        roc_auc_score(labels[known_mask], column[known_mask])
        for labels, known_mask, column in zip(
            part.labels.T, part.known.T, part.scores.T, strict=True
        )
    ]
    assert actual == pytest.approx([0.811497, 0.820802, 0.853733], abs=1e-6)


def test_id_column_among_labels_gets_valid_hint(files, assert_input_error):
    y, scores = (str(INPUTS / "multilabel-id-hint" / name) for name in ("truth.csv", "scores.csv"))
    assert_input_error(["columns: [...]", "id: NAME"], files.load_dataset, y, multilabel=True)
    data = files.load_dataset({"file": y, "id": "Study"}, multilabel=True)
    (part,), _ = files.build_parts(data, {"file": scores, "id": "Study"})
    assert roc_auc_score(part.labels, part.scores) == pytest.approx(0.846115, abs=1e-6)


def test_order_different_from_torchvision_adds_note(files):
    def list_note_subjects(directory, names, split, **keys):
        for name in names.split():
            (files.directory / directory / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (4, 4)).save(files.directory / directory / name)
        data = files.load_dataset(None, split, x={"images": files.directory / directory}, **keys)
        return [note.split()[1] for note in data.notes]

    seeded = {"validation": 0.5, "seed": 0}
    assert list_note_subjects("padded", "0/02.png 0/10.png 1/01.png", seeded) == []
    assert list_note_subjects("files", "0/2.png 0/10.png 1/1.png", seeded) == ["files"]
    assert list_note_subjects("files", "", "none") == []
    assert list_note_subjects("classes", "2/a.png 10/a.png", "none") == ["classes"]
    assert list_note_subjects("classes", "", "none", classes=[10, 2]) == []


def test_image_labels_come_from_directories_or_table(files, assert_input_error):
    for name in "dog/1.png", "cat/10.png", "cat/9.png":
        (files.directory / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(files.directory / "photos" / name)
    images = files.directory / "photos"
    data = files.load_dataset(None, x={"images": images}, positive="dog")
    assert (data.labels.classes, data.labels.codes.tolist()) == (("cat", "dog"), [0, 0, 1])
    table = files.write_file("t.csv", "path,y,use\ndog/1.png,1,a\ngone.png,,b\ncat/9.png,0,a\n")
    data = files.load_dataset(
        "y", table=table, x={"images": images, "column": "path"}, where={"use": "a"}
    )
    assert list(data.x.get_file_names(data.get_split().validation_indices)) == [
        "dog/1.png",
        "cat/9.png",
    ]
    table = {"file": files.write_file("t.csv", "id,y,use\na,1,a\nb,,b\nc,0,a\n"), "id": "id"}
    paths = files.write_file("paths.csv", "id,path\nb,gone.png\nc,cat/9.png\na,dog/1.png\n")
    x, keys = {"images": images, "file": paths, "column": "path"}, {"where": {"use": "a"}}
    data = files.load_dataset("y", table=table, x=x | {"id": "id"}, **keys)
    assert list(data.x.files) == [images / "dog/1.png", images / "cat/9.png"]
    files.write_file("paths.csv", "path\ndog/1.png\ncat/9.png\n")
    assert_input_error("has 2 rows", files.load_dataset, "y", table=table, x=x, **keys)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, 1000), st.integers(2, 7), st.integers(20, 90))
def test_quantile_bins_match_pandas(seed, bin_count, row_count):
    values = np.random.default_rng(seed).normal(50, 30, row_count)
    encoded = encode_slice("age", InputArray("age", values), bin_count)
    # pandas computes a quantile that falls on a value with a rounding error.
    edges = np.quantile(values, np.arange(bin_count + 1) / bin_count) + 1e-9
    assert encoded.codes.tolist() == pd.cut(values, [-np.inf, *edges[1:]], labels=False).tolist()
    assert len(set(encoded.categories)) == bin_count


def test_bins_are_named_after_their_values():
    values = np.array([18, 18, 18, 18, np.nan, 45.126, 1200.4, 1300])
    encoded = encode_slice("age", InputArray("age", values), 4)
    assert encoded.categories == ("18", "45.1", "1200 to 1300", "blank")
    assert encoded.codes.tolist() == [0, 0, 0, 0, 3, 1, 2, 2]


def test_scores_joined_by_id_may_lack_rows_only_with_missing_drop(files, assert_input_error):
    data = files.load_dataset(
        "ill", {"folds": 3, "seed": 0}, table={"file": files.write_table(FRAME), "id": "case"}
    )
    scores = {"file": files.write_table(FRAME[["case", "risk"]][:4:-1], "s.csv"), "id": "case"}
    assert_input_error("of the ids", files.build_parts, data, scores)
    parts, (finding,) = files.build_parts(data, scores, missing="drop")
    assert finding.message.startswith("5 of 60")
    for part in parts:
        assert part.scores.ravel().tolist() == FRAME.risk[part.rows].tolist()


def test_slice_name_fold_is_reserved_with_folds(files, assert_input_error):
    keys = {"table": files.write_table(FRAME), "slices": {"fold": "sex"}}
    assert files.build_parts(files.load_dataset("ill", **keys), "risk")[0][0].slices[
        "fold"
    ].categories == ("f", "m")
    assert_input_error(
        '"fold" is reserved',
        files.build_parts,
        files.load_dataset("ill", {"folds": "view"}, **keys),
        "risk",
    )
