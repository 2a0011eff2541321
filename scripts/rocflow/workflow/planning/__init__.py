"""Turns a config into the graph of tasks that are not cached yet.

To see why a run made a new plan, read `freshness.py`; why a task ran again, `cache_keys.py`.
"""
