"""Evaluation of gates: conditions on a metric that make a run fail if they are not met."""
