"""Batches tasks into jobs, runs them in forked processes, and caches their outputs."""
