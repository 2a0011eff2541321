"""Computes metrics, intervals, tests and result tables from arrays of labels and scores.

This package imports only rocflow's top-level modules. It reads no input data and draws no figures.
"""
