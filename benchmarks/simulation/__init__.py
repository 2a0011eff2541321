"""The simulation studies that coverage_study.py runs."""
