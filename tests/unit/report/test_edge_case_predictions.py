"""Edge-case predictions give a report and paper files that never print "nan" or "None"."""

import re
from dataclasses import replace

import numpy as np
import pytest

from rocflow.analysis.finalization import load_run_summary
from rocflow.records import Categorical, PartId
from rocflow.report.datasets import build_dataset_reports
from rocflow.report.html_renderer import render_report
from rocflow.report.methods import format_methods_markdown
from rocflow.report.paper_tables import iter_paper_tables
from rocflow.stats.settings import UserMetric
from rocflow.store.repository import ResultsRepository
from unit.figures.helpers import make_part, split_into_folds, to_raw_scores
from unit.report.helpers import make_run_summary

pytestmark = pytest.mark.filterwarnings("error")
SLICES = {"site": Categorical(np.arange(60) % 3, ("a", "b", "c", "unused"))}
BINARY, MULTICLASS = (make_part(classes, row_count=60, slices=SLICES) for classes in (2, 3))
MULTILABEL = make_part(3, row_count=60, is_multilabel=True, slices=SLICES)
FIRST_FOLD_MASK = np.arange(60) % 3 == 0


def replace_layout(part, **layout):
    return replace(part, layout=replace(part.layout, **layout))


def make_seed_parts(part):
    return [replace(part, scores=part.scores**seed, id=PartId(seed=str(seed))) for seed in (1, 2)]


def compute_accuracy(y, scores):
    return float(np.mean(y == scores.argmax(axis=1)))


ALL_NEGATIVE = replace(BINARY, labels=np.zeros(60, int))
EMPTY_FOLD = split_into_folds(replace(BINARY, labels=BINARY.labels * ~FIRST_FOLD_MASK))
INFINITE = replace(
    to_raw_scores(BINARY), scores=np.where(BINARY.scores[:, 1:] > 0.5, np.inf, -np.inf)
)
CASES = {
    "constant": [BINARY, replace(BINARY, scores=np.full((60, 2), 0.5))],
    "infinite": [INFINITE, replace_layout(INFINITE, direction="lower")],
    "no positives": [ALL_NEGATIVE, make_seed_parts(ALL_NEGATIVE)],
    "no negatives": [replace(BINARY, labels=np.ones(60, int))] * 2,
    "a fold without positives": [EMPTY_FOLD, EMPTY_FOLD],
    "seeds beside one model": [make_seed_parts(BINARY), BINARY],
    "a third column": [
        replace_layout(replace(MULTICLASS, labels=BINARY.labels), headline_class=1),
        BINARY,
    ],
    "unstated logits": [replace_layout(BINARY, output="scores", difference=True), BINARY],
    "weighted classes": [
        replace(MULTICLASS, weights=np.arange(60.0) % 5),
        make_seed_parts(MULTICLASS),
    ],
    "a class that folds lack": [split_into_folds(replace(MULTICLASS, labels=np.arange(60) % 3))]
    * 2,
    "an unknown label": [replace(MULTILABEL, known=np.tile([True, False, True], (60, 1)))] * 2,
    "labels without thresholds": [
        replace_layout(MULTILABEL, output="scores", thresholds=None),
        MULTILABEL,
    ],
}


def assert_no_nan_or_none(summary):
    page = render_report(summary, {}, 0)["report.html"].decode()
    (report,) = build_dataset_reports(summary)
    texts = [
        re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", " ", page),
        format_methods_markdown([report]),
    ]
    for table in iter_paper_tables(report):
        texts += [table.to_latex().decode(), table.to_csv().decode()]
    assert re.findall(r".{,30}\b(?:nan|None)\b(?!: no check)", "\n".join(texts)) == []


@pytest.mark.parametrize("case", CASES)
def test_edge_case_renders_without_nan_or_none(tmp_path, case):
    assert_no_nan_or_none(
        make_run_summary(tmp_path, {"data": dict(zip("ab", CASES[case], strict=True))})
    )


def test_user_metric_ranks_models_without_cache(tmp_path):
    evaluation_keys = {
        "metrics": {"items": UserMetric(compute_accuracy)},
        "rank_by": "items",
        "resamples": 100,
    }
    make_run_summary(
        tmp_path,
        {"data": {"a": BINARY, "b": replace(BINARY, scores=BINARY.scores[::-1])}},
        **evaluation_keys,
    )
    assert_no_nan_or_none(load_run_summary(ResultsRepository(tmp_path / "results"), None))
