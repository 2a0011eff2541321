"""The page names a winner only when the paired tests do."""

import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import brier_score_loss

from rocflow.analysis.leaderboard import format_model_names
from rocflow.records import Categorical, ScoreLayout
from rocflow.terminal import format_run_summary
from unit.figures.helpers import make_part
from unit.report.helpers import get_column_texts, get_column_values, make_run_summary

GOOD = make_part(separation=1.5)
ALMOST_GOOD = make_part(separation=1.45, seed=1)
POOR = make_part(separation=0.5)


@pytest.fixture
def read_conclusion(open_report, tmp_path):
    def read_text(models, **options):
        page = open_report(make_run_summary(tmp_path, {"data": models}, **options))
        return " ".join(page.locator("#leaderboard p, .caveats li, .lead").all_inner_texts())

    return read_text


def test_model_significantly_better_than_all_is_best(read_conclusion):
    assert read_conclusion({"poor": POOR, "good": GOOD}).startswith("good is best.")


def test_insignificant_lead_gives_no_winner(read_conclusion):
    text = read_conclusion({"poor": POOR, "twin": ALMOST_GOOD, "good": GOOD})
    assert text.startswith("No clear winner.") and "is best" not in text
    assert "cannot tell it from" in text and "ahead of poor" in text


def test_lead_over_baseline_alone_gives_no_winner(read_conclusion):
    text = read_conclusion({"poor": POOR, "twin": ALMOST_GOOD, "good": GOOD}, baseline="poor")
    assert text.startswith("No clear winner.") and "cannot tell it from" in text


@pytest.mark.parametrize(("model_count", "baseline"), [(12, None), (6, "m5")])
def test_sentence_column_and_p_values_agree(open_report, tmp_path, model_count, baseline):
    """The separations are close enough that some one-sided tests would differ from Holm's."""
    separations = np.linspace(1.5, 1.1, model_count)
    models = {
        f"m{n}": make_part(separation=separation, seed=n)
        for n, separation in enumerate(separations)
    }
    summary = make_run_summary(tmp_path, {"data": models}, baseline=baseline)
    page = open_report(summary)
    table = page.locator(".leaderboard")
    answers = dict(
        zip(get_column_texts(table, "Model"), get_column_values(table, "Best?"), strict=True)
    )
    ruled_out = {model for model, answer in answers.items() if answer == "no"}
    losers = {
        row.against if row.difference.value > 0 else row.model
        for row in summary.comparisons
        if row.metric == "roc_auc" and row.p_adjusted < 0.05
    }
    assert losers and (losers <= ruled_out if baseline else losers == ruled_out)
    terminal = format_run_summary(summary)
    assert set(re.findall(r"^  (m\d+) .* no$", terminal, re.MULTILINE)) == ruled_out
    candidates = [model for model in answers if model not in ruled_out]
    for text in (terminal, page.locator("#leaderboard").inner_text()):
        assert f"cannot tell it from {''.join(format_model_names(candidates[1:]))}." in text


def test_single_chance_level_model_gets_caveat_and_is_not_best(read_conclusion):
    text = read_conclusion({"coin": make_part(separation=0.01)})
    assert "best" not in text and "not shown to beat chance" in text


def test_lead_caused_by_leak_gets_caveat(read_conclusion):
    seen_mask = np.arange(300) >= 60
    slices = {"leak": Categorical(seen_mask.astype(int), ("unseen", "seen"))}
    memorised_scores = np.where(
        seen_mask[:, None], make_part(separation=4).scores, make_part(separation=0.01).scores
    )
    memorising_part = replace(GOOD, scores=memorised_scores, slices=slices)
    text = read_conclusion(
        {"parrot": memorising_part, "honest": make_part(separation=1, slices=slices)}
    )
    assert "but the split leaks" in text and "honest is ahead" in text


@pytest.mark.parametrize("classes", [2, 3])
def test_single_class_labels_cannot_be_ranked(read_conclusion, classes):
    part = replace(make_part(classes), labels=np.zeros(300, dtype=int))
    assert read_conclusion({"a": part, "b": part}).startswith("The models cannot be ranked.")


def test_undefined_value_is_dash_and_sorts_last(open_report, tmp_path):
    raw_score_part = replace(
        GOOD,
        scores=GOOD.scores[:, 1:],
        layout=ScoreLayout(("c0", "c1"), (None, 0), 1, "scores", None),
    )
    page = open_report(
        make_run_summary(
            tmp_path, {"data": {"plain": raw_score_part, "poor": POOR, "twin": ALMOST_GOOD}}
        )
    )
    table = page.locator(".leaderboard")
    for order in (["twin", "poor", "plain"], ["poor", "twin", "plain"]):
        table.get_by_role("button", name="Accuracy").click()
        assert table.locator("tbody th").all_inner_texts() == order
    assert "nan" not in page.locator("#leaderboard, #differences").first.inner_text()
    assert get_column_texts(table, "F1")[-1] == "\N{EN DASH}"


def test_best_column_shows_candidates_with_selection_bounds(open_report, tmp_path):
    summary = make_run_summary(
        tmp_path, {"data": {"poor": POOR, "twin": ALMOST_GOOD, "good": GOOD}}
    )
    page = open_report(summary)
    table = page.locator(".leaderboard")
    lower_bounds = [
        summary.selection["data", model].low for model in get_column_texts(table, "Model")
    ]
    verdicts = zip(("maybe", "maybe", "no"), lower_bounds, strict=True)
    assert get_column_texts(table, "Best?") == [
        f"{answer} (≥ {low:.3f})" for answer, low in verdicts
    ]
    lead = page.locator(".lead").inner_text()
    assert "poor" not in lead and "twin" in lead and f"at least {lower_bounds[0]:.3f}" in lead


def test_ranking_by_loss_puts_lowest_first(open_report, tmp_path):
    underconfident_part = replace(GOOD, scores=0.5 + (GOOD.scores - 0.5) / 100)  # as high an AUC
    models = {"timid": underconfident_part, "twin": ALMOST_GOOD}
    page = open_report(make_run_summary(tmp_path, {"data": models}, rank_by="brier"))
    table = page.locator(".leaderboard")
    assert page.locator(".conclusion").inner_text() == "twin is best."
    assert table.locator("[aria-sort=ascending]").all_text_contents() == ["Brier score"]
    losses = [
        brier_score_loss(part.labels, part.scores[:, 1])
        for part in (ALMOST_GOOD, underconfident_part)
    ]
    assert get_column_values(table, "Brier score") == [f"{loss:.3f}" for loss in losses]
    assert get_column_values(page.locator(".differences").first, "Brier score") == [
        f"+{losses[1] - losses[0]:.3f}"
    ]


def test_lead_on_different_rows_gives_no_winner(read_conclusion):
    """On the rows that both have, the model with the lower AUC is clearly the better one."""
    full = make_part(row_count=3000, separation=2.5)
    partial = make_part(row_count=3000, separation=1.5, seed=1)
    rows = np.arange(1000)
    noisy = np.vstack([full.scores[rows], make_part(row_count=3000, separation=0.3).scores[1000:]])
    partial = replace(partial, labels=partial.labels[rows], scores=partial.scores[rows], rows=rows)
    text = read_conclusion({"full": replace(full, scores=noisy), "partial": partial})
    assert text.startswith("No clear winner.") and "behind full" in text


def test_clear_winner_is_announced_once(open_report, tmp_path):
    page = open_report(make_run_summary(tmp_path, {"data": {"poor": POOR, "good": GOOD}}))
    assert page.locator(".conclusion").inner_text() == "good is best."
    assert page.locator(".lead").inner_text().startswith("Adjusted for selecting the best of 2")
