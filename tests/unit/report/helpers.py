"""Results directories and run summaries, built with the real statistics, figures and store."""

from dataclasses import replace
from itertools import cycle

import numpy as np

from rocflow.analysis.finalization import finalize_run
from rocflow.config.schema import ArraySource, EvaluationConfig
from rocflow.figures.version_figures import render_version_figures
from rocflow.hashing import hash_arrays
from rocflow.io.sources import open_rows
from rocflow.records import Part
from rocflow.stats.evaluation import evaluate_parts
from rocflow.store.log_records import ModelResult
from rocflow.store.repository import ResultsRepository
from rocflow.store.version_writer import Provenance, publish_version

DEFAULT_EVALUATION = EvaluationConfig()


def store_version(
    directory,
    predictions,
    dataset="data",
    model="model",
    evaluation=DEFAULT_EVALUATION,
    split=None,
    **provenance_fields,
):
    """Evaluate and publish `predictions`, one part or a list of parts, and return the version.

    `provenance_fields` are passed to `Provenance`.
    """
    parts = [predictions] if isinstance(predictions, Part) else predictions
    chosen_points = provenance_fields.get("chosen", {}).get("thresholds", ())
    frozen_thresholds = {
        (point["rule"], point["class"]): point["threshold"] for point in chosen_points
    }
    result = evaluate_parts(parts, evaluation, frozen_thresholds or None)
    title = f"{dataset} · {model}"
    figures = render_version_figures(result.tables, title, parts[0].layout, evaluation.confidence)
    version_inputs = {
        "split": split or {},
        "model": {"scores": hash_arrays(*(part.scores for part in parts))},
        "settings": {"dataset": dataset, "model": model} | evaluation.to_json(),
    }
    provenance = Provenance(
        dataset=dataset,
        model=model,
        version_inputs=version_inputs,
        dataset_row_count=sum(len(part.labels) for part in parts),
        inputs={f"scores/{model}.npy": "f" * 64},
        runtime_info={"engine": "none"},
        timings={"metrics": 0.25},
        **provenance_fields,
    )
    return publish_version(
        ResultsRepository(directory / "results"), provenance, parts, result, figures
    )


def make_run_summary(
    directory, datasets, gates=(), meta=None, store_options=None, **evaluation_keys
):
    """Simulate a run, and return its summary.

    `datasets` is {dataset: {model: predictions or error message}}. `meta` is keyed by model,
    `store_options` are passed to `store_version`, and `evaluation_keys` to `EvaluationConfig`.
    """
    evaluation = EvaluationConfig(**evaluation_keys)
    model_results = []
    for dataset, models in datasets.items():
        for name, predictions in models.items():
            if isinstance(predictions, str):
                model_results.append(ModelResult(dataset, name, None, predictions))
            else:
                version = store_version(
                    directory, predictions, dataset, name, evaluation, **store_options or {}
                )
                model_results.append(
                    ModelResult(dataset, name, version, meta=(meta or {}).get(name, {}))
                )
    return finalize_run(
        ResultsRepository(directory / "results"),
        model_results,
        evaluation,
        gates,
        directory / "cache",
        1,
    )


def repeat_models(summary, model_count, history_length):
    """Return `summary` with its versions repeated as `model_count` models, and a long history.

    Each model is compared with the first.
    """
    model_results = [
        replace(result, model=f"epoch-{index}")
        for index, result in zip(range(model_count), cycle(summary.model_results))
    ]
    first_comparisons = {row.metric: row for row in summary.comparisons}.values()
    comparisons = [
        replace(row, model=result.model, against="epoch-0")
        for result in model_results[1:]
        for row in first_comparisons
    ]
    history = [
        replace(entry, model=f"epoch-{index % 7}")
        for index, entry in zip(range(history_length), cycle(summary.history))
    ]
    return replace(
        summary,
        model_results=tuple(model_results),
        comparisons=tuple(comparisons),
        history=tuple(history),
    )


def make_image_rows(directory, array):
    np.save(directory / "x.npy", array)
    return open_rows(ArraySource(file=directory / "x.npy"))


def get_column_texts(table, heading):
    """Return the whitespace-normalised text of each visible cell under `heading`."""
    position = table.locator("thead th").all_text_contents().index(heading) + 1
    cells = table.locator(f"tbody tr:not([hidden]) > :nth-child({position})")
    return [" ".join(text.split()) for text in cells.all_text_contents()]


def get_column_values(table, heading):
    """Return the text of each cell under `heading`, without its parenthesised interval."""
    return [text.split(" (")[0] for text in get_column_texts(table, heading)]
