"""A learning curve has only the steps of its series' latest training run."""

import pytest

import rocflow
from rocflow.report import datasets


@pytest.mark.parametrize(
    ("second_run", "expected_steps"),
    [
        ({1: 0.5, 2: 0.4}, [1, 2]),  # restarted, and shorter
        ({3: 0.5}, [1, 2, 3]),  # resumed from a checkpoint
        ({1: 3.0}, [1, 2, 3, 4]),  # the same results again
        ({1: 0.5, 2: 2.0}, [1, 2]),  # step 2 repeats the first run's results
        ({1: 0.5, 3: 0.3, 2: 0.4}, [1, 2, 3]),  # logged out of order
    ],
)
def test_relogged_step_supersedes_later_steps(
    log_scores, run_command, monkeypatch, second_run, expected_steps
):
    curves = []

    def record_curve(ax, series, *arguments):
        curves.append(series)
        return draw_learning_curves(ax, series, *arguments)

    draw_learning_curves = datasets.draw_learning_curves
    monkeypatch.setattr(datasets, "draw_learning_curves", record_curve)
    latest_auc = {}
    for step, noise_scale in [*{1: 3.0, 2: 2.0, 4: 1.0, 3: 1.5}.items(), *second_run.items()]:
        latest_auc[step] = log_scores(noise_scale, step=step).headline.value["roc_auc"]

    run_command("report")

    curve = {step: estimate.value for step, estimate in curves[-1]["net"].items()}
    assert curve == pytest.approx({step: latest_auc[step] for step in expected_steps})
    assert rocflow.load().get("val/net-4").headline.value["roc_auc"] == pytest.approx(latest_auc[4])
