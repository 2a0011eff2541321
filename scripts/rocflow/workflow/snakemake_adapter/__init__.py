"""Connects the workflow engine to Snakemake and Slurm. No other package depends on either."""
