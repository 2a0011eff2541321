"""One module for each model format. `rocflow.models.registry` discovers each one's `LOADER`."""
