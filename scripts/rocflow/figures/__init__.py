"""Matplotlib figures of an evaluation's tables, and their rendering as SVG, PNG or PDF."""
