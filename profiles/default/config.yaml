# Snakemake applies this to every run, over any other profile. It sets only what rocflow needs.
logger: rocflow  # progress by model name; --verbose shows Snakemake's own
keep-going: true  # a job that is lost, as to a time limit, does not stop the others
nolock: true  # rocflow takes its own lock, which does not outlive a killed run
# Jobs write atomically, so an existing output is complete, whatever a killed run recorded.
ignore-incomplete: true
rerun-incomplete: true
rerun-triggers: mtime  # the planner tracks everything else by content
scheduler: greedy  # the default starts a solver for each decision
