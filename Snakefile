# Evaluates classifiers on datasets, and stores versioned ROC results.
#
#   plan -> duplicates, fit, convert -> predict -> evaluate -> summarise -> gates
#
# A job runs one large task or a batch of small ones. Each task records its own status, and the
# job's output is an empty completion marker, so a model that fails does not stop the others.
# Cached scores and stored versions are no rule's output, because Snakemake deletes outputs.

from rocflow.workflow.snakemake_adapter.hooks import Hooks
from rocflow.workflow.snakemake_adapter.rule_inputs import register_module
from rocflow.workflow.snakemake_adapter.rule_resources import RuleResources

is_standalone = workflow.snakefile == workflow.main_snakefile
rule_inputs = register_module(workflow, config, checkpoints, is_standalone)
invocation = rule_inputs.invocation
rule_resources = RuleResources(invocation, rule_inputs.get_job)
hooks = Hooks(invocation)
# A module's prefix is already part of RESULTS, and must not be applied to any other path.
unprefixed = invocation.mark_local
RESULTS = invocation.results_directory
STATE = invocation.state
LOGS = STATE.log_directory


wildcard_constraints:
    job="[0-9a-f]+",


onstart:
    hooks.on_start()


onsuccess:
    hooks.on_success()


onerror:
    hooks.on_error()


rule all:
    """Run the whole workflow. If nothing has changed, print the last run's summary again."""
    input:
        passed=unprefixed(RESULTS / "passed"),
        conclusion=unprefixed(STATE.conclusion),
    log:
        unprefixed(LOGS / "all.log"),
    retries: 0
    localrule: True
    conda:
        rule_resources.get_environment
    params:
        rocflow=rule_resources.build_command,
    shell:
        "{params.rocflow:q} step all {input.conclusion:q}"


checkpoint plan:
    """Hash, validate and split the data, and schedule the tasks that are not cached."""
    input:
        files=unprefixed(rule_inputs.list_built_files),
        trigger=unprefixed(rule_inputs.get_replan_trigger),
    output:
        schedule=unprefixed(STATE.schedule),
    log:
        unprefixed(LOGS / "plan.log"),
    retries: 0
    localrule: True
    conda:
        rule_resources.get_environment
    params:
        rocflow=rule_resources.build_command,
    shell:
        "{params.rocflow:q} step plan {output.schedule:q} 2>&1 | tee {log:q} >&2"


rule duplicates:
    """Hash each row, and find the validation rows that duplicate a training row."""
    input:
        schedule=unprefixed(rule_inputs.find_schedule_path),
    output:
        marker=unprefixed(STATE.get_completion_marker("duplicates", "{job}")),
    log:
        unprefixed(LOGS / "duplicates/{job}.log"),
    conda:
        rule_resources.get_environment
    threads: rule_resources.get_thread_count
    resources:
        **rule_resources.resource_functions,
    params:
        rocflow=rule_resources.build_command,
        label=rule_resources.get_label,
    message:
        "duplicates {params.label}"
    shell:
        "exec {params.rocflow:q} step duplicates {input.schedule:q} {wildcards.job}"
        " --threads {threads} --attempt {resources.attempt} --runtime {resources.runtime}"
        " > {log:q} 2>&1"


rule fit:
    """Fit estimators. An unshared fit also scores the validation rows, if they are one shard."""
    input:
        schedule=unprefixed(rule_inputs.find_schedule_path),
    output:
        marker=unprefixed(STATE.get_completion_marker("fit", "{job}")),
    log:
        unprefixed(LOGS / "fit/{job}.log"),
    priority: 1
    conda:
        rule_resources.get_environment
    threads: rule_resources.get_thread_count
    resources:
        **rule_resources.resource_functions,
    params:
        rocflow=rule_resources.build_command,
        label=rule_resources.get_label,
    message:
        "fit {params.label}"
    shell:
        "exec {params.rocflow:q} step fit {input.schedule:q} {wildcards.job}"
        " --threads {threads} --attempt {resources.attempt} --runtime {resources.runtime}"
        " > {log:q} 2>&1"


rule convert:
    """Convert networks to OpenVINO, and compare their outputs with the original framework's."""
    input:
        schedule=unprefixed(rule_inputs.find_schedule_path),
    output:
        marker=unprefixed(STATE.get_completion_marker("convert", "{job}")),
    log:
        unprefixed(LOGS / "convert/{job}.log"),
    priority: 1
    conda:
        rule_resources.get_environment
    threads: rule_resources.get_thread_count
    resources:
        **rule_resources.resource_functions,
    params:
        rocflow=rule_resources.build_command,
        label=rule_resources.get_label,
    message:
        "convert {params.label}"
    shell:
        "exec {params.rocflow:q} step convert {input.schedule:q} {wildcards.job}"
        " --threads {threads} --attempt {resources.attempt} --runtime {resources.runtime}"
        " > {log:q} 2>&1"


rule predict:
    """Run models on shards of the validation rows, and cache the scores."""
    input:
        schedule=unprefixed(rule_inputs.find_schedule_path),
        fitted=unprefixed(rule_inputs.make_dependency_function("fit")),
        converted=unprefixed(rule_inputs.make_dependency_function("convert")),
    output:
        marker=unprefixed(STATE.get_completion_marker("predict", "{job}")),
    log:
        unprefixed(LOGS / "predict/{job}.log"),
    priority: 1
    conda:
        rule_resources.get_environment
    threads: rule_resources.get_thread_count
    resources:
        **rule_resources.resource_functions,
    params:
        rocflow=rule_resources.build_command,
        label=rule_resources.get_label,
    message:
        "predict {params.label}"
    shell:
        "exec {params.rocflow:q} step predict {input.schedule:q} {wildcards.job}"
        " --threads {threads} --attempt {resources.attempt} --runtime {resources.runtime}"
        " > {log:q} 2>&1"


rule evaluate:
    """Compute the metrics, draw the figures, and store each version atomically."""
    input:
        schedule=unprefixed(rule_inputs.find_schedule_path),
        fitted=unprefixed(rule_inputs.make_dependency_function("fit")),
        predicted=unprefixed(rule_inputs.make_dependency_function("predict")),
        searched=unprefixed(rule_inputs.make_dependency_function("duplicates")),
    output:
        marker=unprefixed(STATE.get_completion_marker("evaluate", "{job}")),
    log:
        unprefixed(LOGS / "evaluate/{job}.log"),
    conda:
        rule_resources.get_environment
    threads: rule_resources.get_thread_count
    resources:
        **rule_resources.resource_functions,
    params:
        rocflow=rule_resources.build_command,
        label=rule_resources.get_label,
    message:
        "evaluate {params.label}"
    shell:
        "exec {params.rocflow:q} step evaluate {input.schedule:q} {wildcards.job}"
        " --threads {threads} --attempt {resources.attempt} --runtime {resources.runtime}"
        " > {log:q} 2>&1"


checkpoint choose:
    """Select series members and thresholds on the choose_on dataset, and plan the others."""
    input:
        files=unprefixed(rule_inputs.list_built_files),  # keeps temp() inputs until here
        schedule=unprefixed(STATE.schedule),
        evaluations=unprefixed(rule_inputs.list_planned_evaluations),
    output:
        chosen_schedule=unprefixed(STATE.chosen_schedule),
    log:
        unprefixed(LOGS / "choose.log"),
    retries: 0
    localrule: True
    conda:
        rule_resources.get_environment
    params:
        rocflow=rule_resources.build_command,
    shell:
        "{params.rocflow:q} step choose {input.schedule:q} {output.chosen_schedule:q}"
        " 2>&1 | tee {log:q} >&2"


rule summarise:
    """Update the `latest` links, compare the models, evaluate the gates, and write the report."""
    input:
        files=unprefixed(rule_inputs.list_built_files),  # keeps temp() inputs until here
        schedule=unprefixed(STATE.schedule),
        evaluations=unprefixed(rule_inputs.list_planned_evaluations),
        chosen_schedule=unprefixed(rule_inputs.list_chosen_schedules),
        chosen_evaluations=unprefixed(rule_inputs.list_chosen_evaluations),
    output:
        summary=update(unprefixed(RESULTS / "summary.csv")),
        comparison=update(unprefixed(RESULTS / "comparison.csv")),
        gates=update(unprefixed(RESULTS / "gates.csv")),
        history=update(unprefixed(RESULTS / "history.csv")),
        report=update(unprefixed(RESULTS / "report.html")),
        conclusion=unprefixed(STATE.conclusion),
    log:
        unprefixed(LOGS / "summarise.log"),
    retries: 0
    localrule: True
    conda:
        rule_resources.get_environment
    params:
        rocflow=rule_resources.build_command,
    shell:
        "{params.rocflow:q} step summarise {input.schedule:q} {input.chosen_schedule:q}"


rule gates:
    """Create `passed` unless a model failed or a gate stops the run. The report is always kept."""
    input:
        gates=unprefixed(RESULTS / "gates.csv"),
        conclusion=unprefixed(STATE.conclusion),
    output:
        passed=touch(unprefixed(RESULTS / "passed")),
    log:
        unprefixed(LOGS / "gates.log"),
    retries: 0
    localrule: True
    conda:
        rule_resources.get_environment
    params:
        rocflow=rule_resources.build_command,
    shell:
        "{params.rocflow:q} step gates {input.conclusion:q}"


# On a cluster, a job whose id starts with "local-" is short, and runs on the submitting node.


use rule duplicates as local_duplicates with:
    wildcard_constraints:
        job="local-[0-9a-f]+",
    localrule: True


use rule evaluate as local_evaluate with:
    wildcard_constraints:
        job="local-[0-9a-f]+",
    localrule: True
