"""Fits, scores and exports classifiers that have the scikit-learn interface."""
