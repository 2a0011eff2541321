"""Executes the tutorial and the guides, and checks their printed output and their results."""

import shutil

import joblib
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

from pages import PageRunner, read_code_blocks
from project import ROOT

NIGHTLY_COMMAND = "rocflow run && rocflow export challenger champion.joblib"


@pytest.fixture
def tumours_project(project):
    shutil.copy(ROOT / "examples/table/tumours.csv", project.directory)
    return project


def test_tutorial_runs_and_matches_sklearn(tumours_project):
    runner = PageRunner("tutorial.md", tumours_project)
    runner.run_remaining_blocks()
    assert len(tumours_project.list_versions("tumours/model")) == 3
    assert len(tumours_project.list_versions("tumours/radius")) == 1
    assert not (tumours_project.results / "passed").exists()

    table = pd.read_csv(tumours_project / "tumours.csv")
    validation_rows = table.iloc[
        np.load(tumours_project.get_latest_directory("tumours/model") / "rows.npy")
    ]
    model = joblib.load(tumours_project / "model.joblib")
    scores = model.predict_proba(validation_rows[model.feature_names_in_])[:, 1]
    expected = roc_auc_score(validation_rows.diagnosis, scores)
    assert tumours_project.read_table("summary.csv").roc_auc[0] == pytest.approx(expected)


@pytest.mark.parametrize("guide", ["table", "test-set", "notebook", "paper"])
def test_guide_runs_on_example_table(tumours_project, guide):
    PageRunner(f"guides/{guide}.md", tumours_project).run_remaining_blocks()
    assert (tumours_project.results / "report.html").exists()


def test_snakemake_guide_deploys_only_passing_model(tumours_project):
    PageRunner("tutorial.md", tumours_project).run_until_after("# train.py")
    PageRunner("guides/snakemake.md", tumours_project).run_remaining_blocks()
    assert list(joblib.load(tumours_project / "model.joblib").feature_names_in_) == ["symmetry"]
    deployed = joblib.load(tumours_project / "deployed/model.joblib")
    assert list(deployed.feature_names_in_) == ["radius", "concavity"]
    assert (
        tumours_project.get_latest_directory("tumours/model").name
        in (tumours_project.results / "report.html").read_text()
    )


def create_digit_directories(project):
    """Copy a quarter of the example's images to photos/test, and the rest to photos/dev in five
    folds.

    Returns the tables of the dev and test images.
    """
    cases = []
    for index, file in enumerate(sorted((ROOT / "examples/images/digits").glob("*/*.png"))):
        subset = "dev" if index % 4 else "test"
        path = f"{file.parent.name}/{file.name}"
        (project / f"photos/{subset}/{path}").parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, project / f"photos/{subset}/{path}")
        cases.append((path, file.parent.name, subset, np.asarray(Image.open(file).convert("RGB"))))
    cases = pd.DataFrame(cases, columns=["path", "label", "part", "pixels"])
    dev, test = (cases[cases.part == subset].reset_index() for subset in ("dev", "test"))
    dev["fold"] = 0
    folds = StratifiedKFold(5, shuffle=True, random_state=0).split(dev, dev.label)
    for fold, (_, held_out) in enumerate(folds):
        dev.loc[held_out, "fold"] = fold
    dev[["path", "label", "fold"]].to_csv(project / "folds.csv", index=False)
    return dev, test


def test_image_guide_matches_pytorch(project):
    import torch

    def to_tensors(cases):
        x = torch.tensor(np.stack(cases.pixels) / 255).permute(0, 3, 1, 2)
        return x, torch.tensor(pd.Categorical(cases.label).codes, dtype=torch.long)

    def compute_ensemble_auc(nets, cases):
        x, y = to_tensors(cases)
        scores = torch.stack([net(x).softmax(1) for net in nets]).mean(0)
        return roc_auc_score(y, scores.detach(), multi_class="ovr")

    dev, test = create_digit_directories(project)
    namespace = {}
    exec(read_code_blocks(ROOT / "docs/guides/images.md", "python")[0], namespace)
    nets = []
    expected = []
    for fold in range(5):
        torch.manual_seed(fold)
        net = namespace["Net"](4).double()  # so that any processor trains the same weights
        optimiser = torch.optim.Adam(net.parameters(), lr=0.01)
        x, y = to_tensors(dev[dev.fold != fold])
        for epoch in range(1, 31):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(net(x), y).backward()
            optimiser.step()
            if epoch in (2, 30):
                (project / f"runs/epoch{epoch}").mkdir(parents=True, exist_ok=True)
                weights = {name: value.float() for name, value in net.state_dict().items()}
                torch.save(weights, project / f"runs/epoch{epoch}/fold{fold}.pt")
        nets.append(net)
        expected.append(
            [compute_ensemble_auc([net], dev[dev.fold == fold]), compute_ensemble_auc([net], test)]
        )

    PageRunner("guides/images.md", project).run_remaining_blocks()
    summary = project.read_table("summary.csv").set_index("model")
    assert summary.roc_auc[["cnn-30", "cnn"]].tolist() == pytest.approx(np.mean(expected, axis=0))

    config = project.read_config()
    config["models"]["cnn"]["file"] = "runs/epoch30/fold{fold}.pt"
    config["models"]["mean"] = {"ensemble": ["cnn"]}
    project.set_config(**config)
    assert "predict" not in project.run_workflow().steps
    summary = project.read_table("summary.csv").set_index(["dataset", "model"]).roc_auc
    assert summary["test", "mean"] == pytest.approx(compute_ensemble_auc(nets, test))
    assert summary["dev", "mean"] == pytest.approx(summary["dev", "cnn"])


def simulate_order_window(night):
    """Return four weeks of simulated orders, 100 a day, that start on day `night`."""
    rng = np.random.RandomState(0)
    order_count = 4000
    day = np.arange(order_count) // 100
    amount, distance = rng.normal(size=(2, order_count))
    channel = rng.choice(["web", "app", "phone"], order_count)
    risk = 2.5 * amount + 0.7 * distance + (channel == "phone") - 2.5
    orders = pd.DataFrame(
        {
            "date": np.datetime64("2026-03-01") + day,
            "amount": (100 + 20 * amount).round(2),
            "distance": (50 + 10 * distance).round(1),
            "channel": channel,
            "fraud": (rng.logistic(size=order_count) < risk).astype(int),
        }
    )
    return orders[(night <= day) & (day < night + 28)]


def test_nightly_guide_replaces_champion_only_when_gates_pass(project):
    runner = PageRunner("guides/nightly.md", project)
    champion = project / "champion.joblib"

    def write_window(orders):
        orders.to_csv(project / "window.csv", index=False)

    def list_stopping_rules():
        return list(project.read_table("gates.csv").query("stops").rule.str.split().str[0])

    def assert_champion_matches_challenger(orders):
        scores = joblib.load(champion).predict_proba(orders.tail(700))
        stored_scores = np.load(project.get_latest_directory("orders/challenger") / "scores.npy")
        np.testing.assert_allclose(scores, stored_scores)

    write_window(simulate_order_window(0))
    runner.run_until_after("rocflow export")
    assert_champion_matches_challenger(simulate_order_window(0))
    first_champion = joblib.load(champion)

    write_window(simulate_order_window(1))
    runner.run_until_after(NIGHTLY_COMMAND)
    assert_champion_matches_challenger(simulate_order_window(1))
    np.testing.assert_allclose(
        np.load(project.get_latest_directory("orders/champion") / "scores.npy"),
        first_champion.predict_proba(simulate_order_window(1).tail(700)),
    )
    second_champion_bytes = champion.read_bytes()

    write_window(simulate_order_window(2).assign(amount=0.0))
    runner.run_remaining_blocks()
    assert "at_least" in list_stopping_rules()
    export_result = project.run_cli("export", "challenger", "champion.joblib", expect_success=False)
    assert "stopped by a gate" in export_result.stderr
    assert champion.read_bytes() == second_champion_bytes

    # Only the training rows lack their distances, so the challenger is still good enough.
    orders = simulate_order_window(3)
    write_window(orders.assign(distance=orders.distance.where(np.arange(len(orders)) >= 2100, 0.0)))
    runner.run_shell(NIGHTLY_COMMAND, expect_success=False)
    assert list_stopping_rules() == ["against"]
    assert champion.read_bytes() == second_champion_bytes

    write_window(simulate_order_window(4))
    runner.run_shell(NIGHTLY_COMMAND)
    assert_champion_matches_challenger(simulate_order_window(4))
    assert champion.read_bytes() != second_champion_bytes
    assert len(project.list_versions("orders/challenger")) == 5
