"""The public Python functions, which run the workflow's statistics on in-memory arrays."""
