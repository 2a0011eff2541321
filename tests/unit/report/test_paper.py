"""The files for a paper, read back by pdflatex and Poppler."""

import io
import re
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

from rocflow.analysis.finalization import finalize_run
from rocflow.config.schema import EvaluationConfig
from rocflow.errors import InputError
from rocflow.records import Categorical
from rocflow.report.datasets import build_dataset_reports
from rocflow.report.latex import format_latex_table
from rocflow.report.methods import format_methods_markdown
from rocflow.report.paper import write_paper
from rocflow.report.paper_tables import iter_paper_tables
from rocflow.stats.settings import OperatingPoint
from rocflow.store.log_records import ModelResult
from rocflow.store.repository import ResultsRepository
from unit.figures.helpers import make_part, split_into_folds, to_raw_scores
from unit.report.helpers import make_run_summary, store_version

SITE_CODES = np.arange(300) % 12
SITES = {"site": Categorical(SITE_CODES, ("Zürich", "100% & more", *(f"h{n}" for n in range(10))))}
PART = replace(make_part(("no", "黑色素瘤"), slices=SITES), groups=np.arange(300) // 3)
MODELS = {"=net_1": PART, "[marker]": to_raw_scores(PART, direction="lower")}


def run_command(*command, directory=None):
    process = subprocess.run(
        command, cwd=directory, capture_output=True, text=True, errors="replace"
    )
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr
    return process.stdout


def compile_latex(source, directory):
    """Compile the LaTeX `source` in `directory`, and return the text of the PDF."""
    (directory / "main.tex").write_text(source)
    log = run_command(
        "pdflatex", "-halt-on-error", "-no-shell-escape", "main.tex", directory=directory
    )
    assert "too large" not in log
    return run_command("pdftotext", "-layout", directory / "main.pdf", "-")


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    write_paper(make_run_summary(directory, {"skin": MODELS}), directory / "paper")
    return directory / "paper"


def test_csv_files_have_full_precision(paper):
    models = pd.read_csv(paper / "skin/models.csv").set_index("model")
    first_row = models.loc["'=net_1"]
    assert first_row.roc_auc == pytest.approx(roc_auc_score(PART.labels, PART.scores[:, 1]))
    assert (first_row.rows, first_row.positives) == (
        300,
        100,
    ) and first_row.roc_auc_low < first_row.roc_auc
    (pair,) = pd.read_csv(paper / "skin/comparisons.csv").itertuples()
    auc_difference = models.roc_auc[pair.model] - models.roc_auc[pair.against]
    assert pair.roc_auc_difference == pytest.approx(auc_difference)
    slices = pd.read_csv(paper / "skin/slices.csv").set_index(["model", "slice"])
    expected = roc_auc_score(PART.labels[SITE_CODES == 0], PART.scores[SITE_CODES == 0, 1])
    assert len(slices) == 24 and slices.roc_auc["'=net_1", "site=Zürich"] == pytest.approx(expected)


@pytest.mark.latex
def test_tables_compile_standalone_and_as_input(paper, tmp_path):
    auc = f"{roc_auc_score(PART.labels, PART.scores[:, 1]):.3f}"
    assert auc in compile_latex((paper / "skin/models.tex").read_text(), tmp_path)
    inputs = "".join(f"\\input{{{file}}}" for file in sorted(paper.glob("skin/*.tex")))
    text = compile_latex(
        r"\documentclass[twocolumn]{article}\usepackage{array,booktabs,graphicx}\begin{document}"
        rf"{inputs}\includegraphics[width=\columnwidth]{{{paper}/skin/roc.pdf}}"
        r" The end\end{document}",
        tmp_path,
    )
    assert re.findall(r"Table (\d)", text) == ["1", "2", "3", "4", "4"]
    for phrase in (
        auc,
        "[marker]",
        "site=100% & more",
        "n = 300, of which 100 positive",
        "The end",
    ):
        assert phrase in text


@pytest.mark.latex
def test_names_are_latex_escaped(tmp_path):
    literal_names = (
        r"\input{x}",
        "$a^2$ & #1 {~} 50%",
        "[1em]",
        "*",
        "<a|b>",
        "a--b",
        '"q"',
        "λ≥2",
    )
    unprintable_names = ("x\\\\\n\n%", "ąþ«🙂", "\x00^^41", "`!`?", "Ærø ßŁ", "a_b/" * 40)
    rows = [(name, "1") for name in (*literal_names, *unprintable_names)]
    text = compile_latex(
        format_latex_table(literal_names[0], ("Name", "n"), rows, (False, True)), tmp_path
    )
    compact_text = "".join(text.split()).replace("ˆ", "^").replace("˜", "~")  # noqa: RUF001
    assert all(name.replace(" ", "") in compact_text for name in literal_names)
    assert "[U+1F642]" in compact_text


@pytest.mark.latex
def test_figures_are_legible_vector_pdfs_and_300_dpi_pngs(paper):
    figures = sorted(paper.rglob("*.pdf"))
    assert len(figures) == 2 + 6 + 3
    for figure in figures:
        assert len(run_command("pdfimages", "-list", figure).splitlines()) == 2  # its header alone
        image = Image.open(figure.with_suffix(".png"))
        assert image.info["dpi"] == pytest.approx((300, 300), abs=0.01) and image.width == 1200
        xml = run_command("pdftohtml", "-xml", "-stdout", "-zoom", "10", "-i", figure)
        width = float(re.search(r'<page [^>]*width="(\d+)"', xml)[1])
        smallest = min(map(float, re.findall(r'<fontspec [^>]*size="(\d+)"', xml)))
        assert smallest / width * 85 / 25.4 * 72 > 6  # points, in a column of 85 mm
    assert "Type 3" not in run_command("pdffonts", paper / "skin/roc.pdf")


@pytest.mark.font
@pytest.mark.latex
def test_chinese_text_is_extractable_from_pdf(paper):
    assert "黑色素瘤" in run_command("pdftotext", paper / "skin/models/=net_1/roc.pdf", "-")


def test_methods_states_row_counts_and_versions(paper):
    text = (paper / "methods.md").read_text()
    assert "on 300 rows from 100 groups; 100 (33.3%) were positive (黑色素瘤)" in text
    assert r"\[marker\]" in text and "Obuchowski" in text and f"numpy {np.__version__}" in text
    assert all(
        version in text for version in pd.read_csv(paper / "skin/models.csv", dtype=str).version
    )
    assert not re.search("fold|seed|weight|bootstrap", text)


CHOSEN_POINT = {"rule": "sensitivity>=0.9", "class": "c1", "threshold": 0.25}
FROZEN_THRESHOLD_PART = replace(make_part(), layout=replace(make_part().layout, thresholds=(0.25,)))


@pytest.mark.parametrize(
    ("part", "options", "expected_phrases", "forbidden_phrases"),
    [
        (
            make_part(),
            {"store_options": {"split": {"validation": 0.25, "seed": 7, "stratify": True}}},
            [
                "held out at random (25% of the rows), stratified by class, with seed 7",
                "on these rows",
            ],
            ["group", "Holm"],
        ),
        (
            split_into_folds(make_part(), 5),
            {"store_options": {"split": {"folds": 5, "seed": 1}}},
            ["5-fold cross-validation", "with seed 1", "means over the folds"],
            ["held out", "stratified"],
        ),
        (
            FROZEN_THRESHOLD_PART,
            {
                "operating_points": (OperatingPoint(sensitivity=0.9),),
                "store_options": {
                    "split": {"by": "part", "is": ["test"]},
                    "chosen": {"on": "val", "member": "m-3", "thresholds": [CHOSEN_POINT]},
                },
            },
            ["part was test", "m stands for m-3", "probability ≥ 0.25, chosen on the dataset val"],
            ["these rows", "same rows"],
        ),
        (
            FROZEN_THRESHOLD_PART,
            {"intervals": "bootstrap", "resamples": 200, "confidence": 0.9},
            ["probability ≥ 0.25, as given", "90% intervals were percentiles of 200 bootstrap"],
            ["DeLong"],
        ),
        (
            replace(make_part(3), weights=np.linspace(1, 2, 300)),
            {},
            ["with 3 classes", "macro", "weighted", "largest score"],
            ["positive"],
        ),
    ],
    ids=["random", "folds", "frozen", "bootstrap", "weighted"],
)
def test_methods_describes_only_the_options_used(
    tmp_path, part, options, expected_phrases, forbidden_phrases
):
    text = format_methods_markdown(
        build_dataset_reports(make_run_summary(tmp_path, {"data": {"m": part}}, **options))
    )
    assert [phrase for phrase in expected_phrases if phrase not in text] == []
    assert [phrase for phrase in forbidden_phrases if phrase in text] == []


def test_methods_names_the_baseline(tmp_path):
    models = {"old": make_part(), "new": make_part(seed=1)}
    summary = make_run_summary(tmp_path, {"data": models}, baseline="old")
    assert "compared with the baseline, old." in format_methods_markdown(
        build_dataset_reports(summary)
    )


def test_every_class_has_metrics_and_operating_point(tmp_path):
    part = replace(make_part(14, is_multilabel=True), weights=np.linspace(1, 2, 300))
    (report,) = build_dataset_reports(make_run_summary(tmp_path, {"data": {"m": part}}))
    tables = {table.name: table for table in iter_paper_tables(report)}
    classes = pd.read_csv(io.BytesIO(tables["classes"].to_csv()))
    aucs = roc_auc_score(part.labels, part.scores, average=None, sample_weight=part.weights)
    assert classes.roc_auc.tolist() == pytest.approx(aucs)
    assert classes.positives.tolist() == part.labels.sum(axis=0).tolist()
    points = tables["operating_points"]
    assert len(pd.read_csv(io.BytesIO(points.to_csv()))) == 14 and "weakest" not in points.caption
    assert all("weighted" in table.caption for table in tables.values())


def test_locally_tuned_threshold_is_distinguished_from_frozen_ones(open_report, tmp_path):
    evaluation = EvaluationConfig(operating_points=(OperatingPoint(sensitivity=0.9),))
    chosen = {"on": "val", "member": None, "thresholds": [CHOSEN_POINT]}
    model_results = [
        ModelResult(
            "data",
            "old",
            store_version(
                tmp_path, FROZEN_THRESHOLD_PART, "data", "old", evaluation, chosen=chosen
            ),
        ),
        ModelResult("data", "new", store_version(tmp_path, make_part(), "data", "new", evaluation)),
    ]
    summary = finalize_run(
        ResultsRepository(tmp_path / "results"),
        model_results,
        evaluation,
        (),
        tmp_path / "cache",
        1,
    )
    text = format_methods_markdown(build_dataset_reports(summary))
    assert "sensitivity ≥ 0.9 on the dataset val, but for new on these rows" in text
    assert "chosen on the same rows" not in text and "chosen on other rows" not in text
    note = open_report(summary).locator(".thresholds details .note").inner_text()
    assert "chosen on val" in note and "Those of new were chosen on these rows" in note


def test_rewriting_removes_stale_files_and_preserves_user_files(tmp_path):
    directory = tmp_path / "paper"
    part = to_raw_scores(make_part())
    write_paper(make_run_summary(tmp_path, {"data": {"old": part}}), directory)
    (directory / "main.tex").write_text("mine")
    summary = make_run_summary(tmp_path, {"data": {"new": part}})
    written_paths = write_paper(summary, directory)
    actual_paths = {path for path in directory.rglob("[!.]*") if path.is_file()}
    assert (
        actual_paths == {*written_paths, directory / "main.tex"}
        and not (directory / "data/models/old").exists()
    )

    (directory / "methods.md").write_text("edited")
    with pytest.raises(InputError, match=r"cannot overwrite .*methods\.md: the file was edited"):
        write_paper(summary, directory)
    assert (directory / "methods.md").read_text() == "edited"

    (directory / ".rocflow-paper.json").unlink()
    with pytest.raises(InputError, match=r"methods\.md: the file is not listed in .*paper\.json"):
        write_paper(summary, directory)
    assert (directory / "methods.md").read_text() == "edited"


def test_write_paper_raises_without_results(tmp_path):
    with pytest.raises(InputError, match="no model has a result"):
        write_paper(make_run_summary(tmp_path, {"data": {"m": "killed"}}), tmp_path / "paper")
