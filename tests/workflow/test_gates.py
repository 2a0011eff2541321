"""Gates and pruning through the command line, on data that changes between runs."""

import numpy as np
import pandas as pd

from project import Project


def test_regression_stops_every_run_until_accepted(project):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 1200)
    noise = rng.normal(size=1200)

    def write_nightly_data(row_indices, class_separation, class_names=("well", "ill")):
        columns = {
            "case": row_indices,
            "y": np.array(class_names)[y[row_indices]],
            "s": noise[row_indices] + class_separation * y[row_indices],
        }
        pd.DataFrame(columns).to_csv(project / "t.csv", index=False)
        dataset = {"table": {"file": "t.csv", "id": "case"}, "y": "y", "positive": class_names[1]}
        project.set_config(
            datasets={"d": dataset | {"split": "none"}},
            models={"m": {"scores": "s"}},
            gates=[{"metric": "roc_auc", "against": "best", "margin": 0.01}],
        )

    write_nightly_data(np.arange(400), 2.1)
    assert "warning: d/m" in project.run_workflow().stderr
    best_version = project.get_latest_directory().name

    write_nightly_data(np.arange(401)[::-1], 0.1, ("benign", "malignant"))
    assert "the 400 cases that they share" in project.run_workflow(expect_success=False).stderr

    write_nightly_data(np.arange(800, 1200), 0.1)
    assert "the data may be the cause" in project.run_workflow(expect_success=False).stderr
    assert list(project.read_table("gates.csv").against) == [f"m@{best_version}"]
    assert not (project.results / "passed").exists()

    project.run_cli("accept", "m")
    assert "just accepted" in project.run_workflow().stderr
    assert (project.results / "passed").exists()
    assert len(project.list_versions()) == 3


def test_stored_file_used_as_input_survives_prune_from_other_directory(project, tmp_path_factory):
    project.create_binary_example(row_count=40_000)
    project.config["datasets"]["d"]["split"] = {"validation": 0.5, "seed": 1}
    (project / "weight.txt").write_text("3")
    project.write_config()
    project.run_workflow()
    rows_path = project.get_latest_directory() / "rows.npy"
    project.config["datasets"]["d"]["split"] = {"rows": str(rows_path)}
    (project / "weight.txt").write_text("0.1")
    project.write_config()
    project.run_workflow()
    assert (project.get_latest_directory() / "rows.npy").samefile(rows_path)

    other_project = Project(tmp_path_factory.mktemp("elsewhere"))
    other_project.run_cli("prune", "--results", project.results, "--keep", "0", "--yes")

    assert rows_path.exists()
    for content in project.read_result_files().values():
        assert bytes(project.directory.resolve()) not in content
