"""Storage in the results directory: versions, their manifests, and the event log."""
