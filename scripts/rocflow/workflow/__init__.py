"""The workflow engine behind the Snakefile.

Snakemake compares file dates and starts a process for each job, so rocflow keeps its own task
graph and content-addressed cache, and Snakemake schedules batches of those tasks.

- `planning` turns the config into a task graph.
- `execution` batches tasks into jobs, runs them, and caches their outputs.
- `steps` has the command of each rule.
- `snakemake_adapter` is the only code that uses Snakemake or Slurm.
"""
