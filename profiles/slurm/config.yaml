# rocflow run --profile slurm
# Add your site's settings on the command line or in a copy, for example:
#   --default-resources slurm_account=lab slurm_partition=cpu
executor: slurm
jobs: 50
local-cores: 2  # for the small steps, which stay on the submitting node
retries: 2  # only for a job that was killed, each time with twice the memory and time
latency-wait: 60  # a shared file system may show a new file late
slurm-status-command: squeue  # needs no accounting database; rocflow asks sacct about purged jobs
slurm-init-seconds-before-status-checks: 1  # each check that finds no finished job adds 10 s
seconds-between-status-checks: 5
