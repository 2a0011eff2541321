"""Validation and encoding of labels, splits and scores, and detection of data leaks."""
