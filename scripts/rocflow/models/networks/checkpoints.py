"""Selects one set of weights in a PyTorch checkpoint, and loads it into a network."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rocflow.formatting import format_list
from rocflow.models.base import ModelContext, build_file_error, summarise_error

SAVE_STATE_DICT_CODE = "torch.save(model.state_dict(), file)"
ROOT_KEY = "."  # the `checkpoint_key` of weights at the top level that have no prefix
_MAX_DEPTH = 4  # of nested dictionaries
# torch.compile and DataParallel insert these into the names of a wrapped module's weights.
_WRAPPER_PATTERN = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|module)\.")
# The buffers of a loss function, and AveragedModel's counter.
_TRAINING_STATE_PATTERN = re.compile(
    r"(?:^|[._])(?:loss|losses|lossfn|criterion|criteria)[._]"
    r"|(?:^|\.)(?:pos_weight|class_weights?|n_averaged)$"
)


@dataclass(frozen=True)
class WeightSet:
    """The entries of one dictionary in a checkpoint whose names start with the same prefix.

    Each `WeightSet` is a candidate state_dict for the network. A checkpoint may contain several,
    such as the trained weights under "model." and their moving average under "ema.".
    """

    dictionary_key: str  # the dotted path of `dictionary`; empty for the top level
    dictionary: Mapping[str, Any]
    prefix: str  # empty, or ending in a dot
    stored_names: dict[str, str]  # from the network's names to those in `dictionary`

    @property
    def key(self) -> str:
        """The value of the config option `checkpoint_key` that selects these weights.

        The value is `dictionary_key` and `prefix` joined by a dot, such as "state_dict.model", or
        "." if both are empty.
        """
        return _join_keys(self.dictionary_key, self.prefix.removesuffix(".")) or ROOT_KEY


@dataclass(frozen=True)
class _LoadResult:
    """The mismatches that `load_state_dict` reported for one weight set."""

    missing_names: list[str]
    unexpected_names: list[str]  # without the prefix
    error: str | None = None

    @property
    def is_complete(self) -> bool:
        """Whether `load_state_dict` raised no error and every weight of the network got a value.

        Extra weights in the checkpoint do not affect the result.
        """
        return not self.missing_names and self.error is None


def is_training_state(name: str) -> bool:
    """Return whether the state_dict key `name` looks like state that only training uses.

    The result is based on the name alone. It is True for the buffers of a loss function, such as
    "criterion.weight" or "pos_weight", and for the counter "n_averaged" of PyTorch's
    `AveragedModel`.
    """
    return _TRAINING_STATE_PATTERN.search(name) is not None


def load_checkpoint(context: ModelContext, module: Any, checkpoint: Any) -> None:
    """Find the state_dict for the PyTorch `module` in `checkpoint`, and load it in place.

    `checkpoint` is the deserialised content of the model's file, and may contain several
    state_dicts, in nested dictionaries or under name prefixes. The model's `checkpoint_key` option
    selects among them. Raises InputError if no state_dict matches `module`, or if several with
    different values match and `checkpoint_key` does not select one. Also raises InputError if a
    weight of `module` is missing, or if a stored weight is left unused; `_filter_model_weights`
    defines the exceptions.
    """
    candidates = _list_candidates(context, module, checkpoint)
    complete_sets = candidates
    if len(candidates) > 1:
        complete_sets = [item for item in candidates if _load_weight_set(module, item).is_complete]
    selected_set = _select_weight_set(context, complete_sets or candidates, bool(complete_sets))
    result = _load_weight_set(module, selected_set)

    outer_names = _list_outer_names(context, selected_set)
    unloaded_names = [selected_set.prefix + name for name in result.unexpected_names] + outer_names
    unused_names = _filter_model_weights(unloaded_names, selected_set, complete_sets)
    if result.is_complete and not unused_names:
        return

    key = f"models.{context.name}"
    hint = f"Every weight must match. Check {key}.network and {key}.params."
    if result.is_complete and set(unused_names) <= set(outer_names):
        hint += (
            " If those weights are not used in prediction, set"
            f" `{key}.checkpoint_key: {selected_set.key}`."
        )
    mismatch = _describe_mismatch(result, unused_names)
    cause = f"does not match the network {context.model.network}: {mismatch}"
    raise build_file_error(context.name, context.model, cause, hint)


def _filter_model_weights(
    names: list[str], selected_set: WeightSet, complete_sets: list[WeightSet]
) -> list[str]:
    """Return the items of `names` that must be reported as weights that the network did not load.

    `names` are the keys of `selected_set.dictionary` that were not loaded. A key is omitted if
    `is_training_state` accepts it. A key is also omitted if it belongs to another `WeightSet` of
    the same dictionary in `complete_sets`, which lists the candidates that have every weight of the
    network.
    """
    alternative_names: set[str] = set()
    for weight_set in complete_sets:
        if weight_set is not selected_set and weight_set.dictionary is selected_set.dictionary:
            alternative_names.update(weight_set.stored_names.values())
    return [
        name
        for name in names
        if name not in alternative_names
        # The prefix is removed, because it may itself be the name of a loss module.
        and not is_training_state(name.removeprefix(selected_set.prefix))
    ]


def _describe_mismatch(result: _LoadResult, unused_names: list[str]) -> str:
    """Return a clause for an error message that says how a checkpoint differs from the network.

    The clause is `result.error` if that is set. Otherwise the clause lists `result.missing_names`,
    the weights that only the network has, and `unused_names`, the weights that only the checkpoint
    has.
    """
    if result.error:
        return result.error
    details = []
    if result.missing_names:
        details.append(f"the file lacks {format_list(result.missing_names)}")
    if unused_names:
        details.append(f"the network lacks {format_list(unused_names)}")
    return "; ".join(details)


def _list_candidates(context: ModelContext, module: Any, checkpoint: Any) -> list[WeightSet]:
    """Return the `WeightSet`s in `checkpoint` that may be the state_dict of the PyTorch `module`.

    If the model's `checkpoint_key` option is set, only the sets at or below that dotted path are
    considered. `_filter_best_matches` then filters and sorts the sets. Raises InputError if
    `checkpoint` has no dictionary of tensors, or if no set is at or below `checkpoint_key`.
    """
    network_names = list(module.state_dict())
    weight_sets = [
        weight_set
        for key, dictionary in _iter_tensor_dictionaries(checkpoint)
        for weight_set in _split_by_prefix(key, dictionary, network_names)
    ]
    if not weight_sets:
        cause = "contains no state_dict, but a pickled model or another object"
        raise build_file_error(
            context.name, context.model, cause, f"Save the weights with {SAVE_STATE_DICT_CODE}."
        )
    requested_key = context.model.checkpoint_key
    selectable_sets = [item for item in weight_sets if _is_under_key(item.key, requested_key)]
    if not selectable_sets:
        available_keys = [item.key for item in _filter_best_matches(weight_sets)]
        raise build_file_error(
            context.name,
            context.model,
            f'has no weights for {context.model.network} under "{requested_key}"',
            f"Set models.{context.name}.checkpoint_key to one of: {format_list(available_keys)}",
        )
    return _filter_best_matches(selectable_sets)


def _filter_best_matches(weight_sets: list[WeightSet]) -> list[WeightSet]:
    """Return the items of `weight_sets` that match the most weight names of the network.

    The result is sorted by the number of matching names, largest first. The first item is always
    included. Each other item is included only if it matches more than half as many names as the
    first item.
    """
    best_set, *other_sets = sorted(weight_sets, key=lambda item: -len(item.stored_names))
    half_count = len(best_set.stored_names) / 2
    return [best_set, *(item for item in other_sets if len(item.stored_names) > half_count)]


def _iter_tensor_dictionaries(
    value: Any, key: str = "", depth: int = 0
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield (dotted path, dict) for each mapping nested in `value` that directly contains a tensor.

    `value` itself is included, and each yielded dict has only the entries with string keys. `key`
    and `depth` are the dotted path and the nesting depth of `value` in the checkpoint. Mappings
    that are nested more than `_MAX_DEPTH` levels deep are skipped.
    """
    import torch

    if not isinstance(value, Mapping) or depth > _MAX_DEPTH:
        return
    entries = {name: item for name, item in value.items() if isinstance(name, str)}
    if any(map(torch.is_tensor, entries.values())):
        yield key, entries
    for name, item in value.items():
        yield from _iter_tensor_dictionaries(item, _join_keys(key, str(name)), depth + 1)


def _split_by_prefix(
    key: str, dictionary: Mapping[str, Any], network_names: list[str]
) -> list[WeightSet]:
    """Return a `WeightSet` for each prefix under which `dictionary` has weights of the network.

    `network_names` are the keys of the network's state_dict. For example, if they include
    "fc.weight", the entry "model.fc.weight" belongs to the set with the prefix "model.". The name
    components "module." and "_orig_mod.", which PyTorch's wrappers insert, are ignored after the
    prefix. A set with the empty prefix is always returned, even if it matches no names. `key` is
    the dotted path of `dictionary` in the checkpoint.
    """
    exact_names = set(network_names)
    unwrapped_names = {_WRAPPER_PATTERN.sub("", name): name for name in network_names}
    names_by_prefix: defaultdict[str, dict[str, str]] = defaultdict(dict, {"": {}})
    for stored_name in dictionary:
        prefix_lengths = [0, *(dot.end() for dot in re.finditer(r"\.", stored_name))]
        for prefix_length in prefix_lengths:
            prefix = stored_name[:prefix_length]
            name = stored_name[prefix_length:]
            if name in exact_names:
                names_by_prefix[prefix][name] = stored_name
            elif not _WRAPPER_PATTERN.match(name):  # a leading wrapper is part of a longer prefix
                network_name = unwrapped_names.get(_WRAPPER_PATTERN.sub("", name))
                if network_name is not None:
                    names_by_prefix[prefix].setdefault(network_name, stored_name)
    return [WeightSet(key, dictionary, prefix, names) for prefix, names in names_by_prefix.items()]


def _select_weight_set(
    context: ModelContext, weight_sets: list[WeightSet], are_complete: bool
) -> WeightSet:
    """Return the item of `weight_sets` to load into the network.

    The item whose `key` equals the model's `checkpoint_key` option is returned if there is one, and
    the first item otherwise. `are_complete` is true if the items are treated as having every weight
    of the network. In that case, if no `key` matches and the items have different tensor values,
    the choice is ambiguous and InputError is raised.
    """
    best_set, *other_sets = weight_sets
    for weight_set in weight_sets:
        if weight_set.key == context.model.checkpoint_key:
            return weight_set
    if are_complete and not all(_has_equal_weights(best_set, item) for item in other_sets):
        raise build_file_error(
            context.name,
            context.model,
            f"contains several different sets of weights that match {context.model.network}",
            f"Set models.{context.name}.checkpoint_key to the one to evaluate:"
            f" {format_list([item.key for item in weight_sets])}",
        )
    return best_set


def _has_equal_weights(left: WeightSet, right: WeightSet) -> bool:
    """Return whether `left` and `right` have equal tensors for each network weight that both have.

    Weights that only one of the two sets has, and values that are not tensors, are ignored.
    """
    import torch

    for name in left.stored_names.keys() & right.stored_names.keys():
        left_value = left.dictionary[left.stored_names[name]]
        right_value = right.dictionary[right.stored_names[name]]
        if torch.is_tensor(left_value) and not torch.equal(left_value, right_value):
            return False
    return True


def _load_weight_set(module: Any, weight_set: WeightSet) -> _LoadResult:
    """Copy the tensors of `weight_set` into the PyTorch `module`, and return what did not match.

    The result lists the weights that `weight_set` lacks and the weights that `module` does not
    have. A weight that two layers share is not missing if it was loaded under either name. If
    PyTorch raises RuntimeError, as it does for a shape mismatch, the result has only the error
    text, and `module` may be partly loaded.
    """
    import torch

    matched_names = set(weight_set.stored_names.values())
    # Unmatched tensors are passed too, because a layer's load hook may rename them.
    state_dict = {
        name.removeprefix(weight_set.prefix): value
        for name, value in weight_set.dictionary.items()
        if name.startswith(weight_set.prefix) and name not in matched_names
        if torch.is_tensor(value)
    }
    for network_name, stored_name in weight_set.stored_names.items():
        state_dict[network_name] = weight_set.dictionary[stored_name]
    try:
        missing_names, unexpected_names = module.load_state_dict(state_dict, strict=False)
    except RuntimeError as error:
        details = str(error).splitlines()[1:2] or [summarise_error(error)]
        return _LoadResult([], [], details[0].strip().rstrip("."))
    # safetensors keeps one name of a weight that two layers share.
    tensors = module.state_dict(keep_vars=True)
    loaded_ids = {id(tensor) for name, tensor in tensors.items() if name not in missing_names}
    missing_names = [name for name in missing_names if id(tensors[name]) not in loaded_ids]
    return _LoadResult(missing_names, unexpected_names)


def _list_outer_names(context: ModelContext, weight_set: WeightSet) -> list[str]:
    """Return the keys of the tensors in `weight_set.dictionary` that lack `weight_set.prefix`.

    These tensors are not loaded, but may have been part of the trained model. An example is a
    normalisation layer that a Lightning module applies before the network. If the model's
    `checkpoint_key` option is set, only tensors at or below that dotted path are included.
    """
    import torch

    return [
        name
        for name, value in weight_set.dictionary.items()
        if torch.is_tensor(value) and not name.startswith(weight_set.prefix)
        if _is_under_key(_join_keys(weight_set.dictionary_key, name), context.model.checkpoint_key)
    ]


def _is_under_key(key: str, parent_key: str | None) -> bool:
    """Return whether the dotted path `key` equals `parent_key` or starts with it and a dot.

    The result is always True if `parent_key` is None or ".", which both mean the whole checkpoint.
    """
    return parent_key in (None, ROOT_KEY) or f"{key}.".startswith(f"{parent_key}.")


def _join_keys(*keys: str) -> str:
    return ".".join(filter(None, keys))
