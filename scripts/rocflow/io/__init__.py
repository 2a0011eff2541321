"""File input and output: readers for arrays, tables and images, atomic writes and file locks.

This package does not interpret labels or scores; `rocflow.data` does.
"""
