"""Counts the folds, repeats and seeds that the parts of a version cover."""

from dataclasses import dataclass

from rocflow.store.manifest import Manifest


@dataclass(frozen=True)
class PartCounts:
    """The numbers of folds, repeats, seeds and fold models of a version. Each is 0 if unused."""

    fold_count: int  # in each repeat
    repeat_count: int
    seed_count: int
    # Models trained on another dataset's folds, each of which scores every row. Part ids and the
    # statistics treat them as seeds.
    fold_model_count: int

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> PartCounts:
        """Count the distinct folds, cross-validation repeats, seeds and fold models in `manifest`.

        A fold model is a model that was trained on one fold of another dataset, and that scores
        every row of this dataset. The part ids record each combination of a fold model and a seed
        as a separate seed. If there are fold models, `seed_count` is therefore the number of seeds
        per fold model, or 0 if each fold model has only one seed.
        """
        part_ids = [part.id for part in manifest.parts]
        fold_count = len({part_id.fold for part_id in part_ids} - {None})
        repeat_count = len({part_id.repeat for part_id in part_ids} - {None})
        seed_count = len({part_id.seed for part_id in part_ids} - {None})
        fold_model_count = len(manifest.version_inputs.get("model", {}).get("fold models", ()))
        if fold_model_count:
            seed_count = seed_count // fold_model_count if seed_count > fold_model_count else 0
        return cls(fold_count, repeat_count, seed_count, fold_model_count)

    def get_counts_by_noun(self) -> dict[str, int]:
        """Return the non-zero counts, keyed by singular noun, such as {"fold": 5, "seed": 3}."""
        counts = {
            "fold": self.fold_count,
            "repeat": self.repeat_count,
            "fold model": self.fold_model_count,
            "seed": self.seed_count,
        }
        return {noun: count for noun, count in counts.items() if count}

    def __str__(self) -> str:
        counts = self.get_counts_by_noun().items()
        terms = (f"{count:,} {noun}{'' if count == 1 else 's'}" for noun, count in counts)
        return " \N{MULTIPLICATION SIGN} ".join(terms)
