"""The `rocflow` command line. `rocflow.workflow` implements the commands `run` and `step`."""
