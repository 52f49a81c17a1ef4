"""Imports point one way, and the light entry points stay light."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BASE = {"errors", "status", "schemas", "spec", "targets", "uris"}
PIPELINE = BASE | {"engine", "data", "store", "tasks", "extraction", "valuation", "training"}
# Each part of gradmill, and the other parts that it may import.
ALLOWED = {
    "__init__": PIPELINE,
    "errors": set(),
    "status": set(),
    "schemas": set(),
    "spec": {"errors"},
    "targets": {"errors"},
    "uris": {"errors"},
    "engine": {"errors", "spec", "status"},
    "data": BASE,
    "store": BASE,
    "tasks": BASE | {"engine", "data"},
    "extraction": BASE | {"engine", "data", "store", "tasks"},
    "valuation": BASE | {"engine", "data", "store", "tasks"},
    "training": BASE | {"engine", "store"},
    "conf": set(),
    "jobs": PIPELINE | {"conf"},
}


def imports(file):
    """Every module that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sources():
    for file in (ROOT / "pipeline/gradmill").rglob("*.py"):
        yield file.relative_to(ROOT / "pipeline/gradmill").parts[0].removesuffix(".py"), file
    for part in ("jobs", "conf"):
        yield from ((part, file) for file in (ROOT / part).rglob("*.py"))


def violation(part, module):
    package, _, rest = module.partition(".")
    if package == "gradmill":
        return rest.partition(".")[0] not in {part, "", "__version__", *ALLOWED[part]}
    if part == "engine":
        return package not in {"torch", "numpy", *sys.stdlib_module_names}
    if package in ("ray", "hydra", "omegaconf"):
        return part != "jobs"
    return package in ("pipeline", "jobs", "conf", "tests", "benchmarks") or (part, package) == ("store", "torch")


def test_imports_point_one_way():
    assert {part for part, _ in sources()} == set(ALLOWED)
    wrong = [(str(file), module) for part, file in sources() for module in imports(file) if violation(part, module)]
    assert wrong == []


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from gradmill.jobs.cli import main; main(['--help']); main(['--version'])", "torch ray hydra pyarrow numpy"),
        ("from gradmill.jobs.cli import main; main(['extract', '--cfg', 'job'])", "torch ray"),
        ("import gradmill.jobs.status, gradmill.jobs.verify; gradmill.open_run", "torch ray hydra"),
        ("from gradmill import *", "ray hydra omegaconf"),
    ],
)
def test_entry_points_load_no_more_than_they_need(code, absent):
    check = f"import sys; {code}; loaded = set({absent.split()}) & set(sys.modules); assert not loaded, loaded"
    subprocess.run([sys.executable, "-P", "-c", check], check=True)
