"""Orders values, versions or models by a metric, whether higher or lower is better."""

import math
from collections.abc import Callable, Iterable


def apply_direction(value: float, better: str | None) -> float:
    """Return the metric value `value` with a sign such that a higher result is better.

    `better` says which values of the metric are better: "higher", "lower", or None if the metric
    has no direction. `value` is negated for "lower", and is otherwise returned unchanged.
    """
    return -value if better == "lower" else value


def sort_best_first[T](
    items: Iterable[T], get_value: Callable[[T], float], better: str | None
) -> list[T]:
    """Return `items` sorted from the best to the worst value of `get_value(item)`.

    If `better` is "lower", the lowest value is first. If `better` is "higher" or None, the highest
    value is first. Items whose value is NaN are last, and tied items keep their order.
    """

    def get_sort_key(item: T) -> tuple[bool, float]:
        value = get_value(item)
        if math.isnan(value):
            return True, 0.0
        return False, -apply_direction(value, better)

    return sorted(items, key=get_sort_key)
