"""A user's metric imports only tracked files, when it is loaded and when it is called."""

import os
import py_compile
import sys
from pathlib import Path

import pytest

from rocflow.config.load import parse_config
from rocflow.errors import InputError
from rocflow.hashing import hash_file
from rocflow.stats.evaluation import evaluate_parts
from rocflow.stats.settings import MetricId
from rocflow.workflow.planning.dependencies import DependencyTracker
from rocflow.workflow.user_metrics import load_metrics
from unit.stats.samples import make_part, simulate_scores

FUNCTION = "def cost(y, scores):\n    return prices.PRICE\n"
SOURCES = {
    "eager": f"import prices\n{FUNCTION}",
    "in function": "def cost(y, scores):\n    import prices\n    return prices.PRICE\n",
    "lazy": f"{'lazy ' * (sys.version_info >= (3, 15))}import prices\n{FUNCTION}",
    "error caught": (
        "def cost(y, scores):\n    try:\n        from prices import PRICE\n"
        "    except Exception:\n        PRICE = 0\n    return PRICE\n"
    ),
    "only on a resample": (
        "calls = []\ndef cost(y, scores):\n    calls.append(1)\n    if len(calls) == 1:\n"
        "        return 5\n    import prices\n    return prices.PRICE\n"
    ),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("code").mkdir()
    Path("code/prices.py").write_text("PRICE = 5")


def evaluate_cost(source, function="code/costs.py:cost", **keys):
    Path("code/costs.py").write_text(source)
    config = parse_config(
        {
            "datasets": {"d": {"y": "y.npy", "split": "none"}},
            "models": {"m": {"scores": "m.npy"}},
            "evaluation": {"metrics": {"cost": {"function": function, **keys}}, "resamples": 100},
        }
    )
    digests = {path: hash_file(path) for path in DependencyTracker(config).metric_paths}
    with load_metrics(config.evaluation, digests) as settings:
        return (
            evaluate_parts([make_part(*simulate_scores("binary"))], settings)
            .get_estimate(MetricId("cost"))
            .value
        )


@pytest.mark.parametrize("source", SOURCES.values(), ids=list(SOURCES))
def test_import_requires_depends(source):
    message = r'(?s)metric "cost" imports code/prices\.py.*evaluation\.metrics\.cost\.depends'
    with pytest.raises(InputError, match=message):
        evaluate_cost(source)
    original_path = sys.path.copy()
    assert evaluate_cost(source, depends="code/prices.py") == 5
    assert sys.path == original_path and not {"costs", "prices"} & sys.modules.keys()


def test_stale_bytecode_is_ignored():
    module = Path("code/prices.py")
    py_compile.compile(module, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    stat = module.stat()
    module.write_text("PRICE = 7")
    os.utime(module, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert evaluate_cost(SOURCES["in function"], depends=["code"]) == 7


def test_module_is_executed_once_for_all_calls():
    Path("code/prices.py").write_text("import os\nos.mkdir('imported')\nPRICE = 5")
    assert evaluate_cost(SOURCES["in function"], depends=["code/*.py"]) == 5


def test_errors_name_the_metric_key():
    with pytest.raises(InputError, match=r"(?s)evaluation\.metrics\.cost is.*Did you mean cost"):
        evaluate_cost(FUNCTION, function="code/costs.py:costt")
    with pytest.raises(InputError, match=r"evaluation\.metrics\.cost\.depends lists absent\.txt"):
        evaluate_cost(FUNCTION, depends=["absent.txt"])
