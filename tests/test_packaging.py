"""pyproject.toml declares what the code imports, and the package's public names are where it says."""

import ast
import inspect
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import securefed

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "securefed"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
NEED_AN_EXTRA = {
    "transport/flower": "flower",
    "flower": "flower",
    "deployment/apps.py": "flower",
    "experiments/progress.py": "notebook",
}
DISTRIBUTIONS = packages_distributions()


def names(requirements):
    return {canonicalize_name(Requirement(line).name) for line in requirements}


def undeclared(path, requirements, local=()):
    modules = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            modules |= {name.name.split(".")[0] for name in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module.split(".")[0])
    declared = names([*PROJECT["dependencies"], *requirements])
    return [
        f"{path.relative_to(ROOT)} imports {module}"
        for module in modules - sys.stdlib_module_names - {"securefed", *local}
        if declared.isdisjoint(map(canonicalize_name, DISTRIBUTIONS.get(module, [module])))
    ]


def test_the_source_imports_only_what_it_declares_and_extras_only_where_they_belong():
    faults = []
    for path in SOURCE.rglob("*.py"):
        extra = next((name for part, name in NEED_AN_EXTRA.items() if path.is_relative_to(SOURCE / part)), "")
        faults += undeclared(path, EXTRAS.get(extra, []))
    assert faults == []


@pytest.mark.parametrize(
    ("folder", "extras"),
    [("tests", ["dev", "flower"]), ("benchmarks", ["dev", "flower"]), ("examples", ["flower"])],
)
def test_tests_benchmarks_and_examples_import_only_what_is_declared(folder, extras):
    local = {path.stem for home in ("tests", folder) for path in (ROOT / home).rglob("*.py")}
    requirements = [line for extra in extras for line in EXTRAS[extra]]
    # NVIDIA FLARE's example runs in an environment of its own.
    paths = [path for path in (ROOT / folder).rglob("*.py") if path.parent.name != "nvidia_flare"]
    assert paths
    assert [fault for path in paths for fault in undeclared(path, requirements, local)] == []


def test_what_make_installs_is_pinned_within_its_bounds():
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().split())
    pins = {canonicalize_name(name): pin for name, pin in pins.items()}
    for line in (*PROJECT["dependencies"], *EXTRAS["flower"], *EXTRAS["dev"]):
        if (needed := Requirement(line)).name != "securefed":
            assert {bound.operator for bound in needed.specifier} == {">=", "<"}, line
            assert pins[canonicalize_name(needed.name)] in needed.specifier, line


def test_type_checkers_and_programs_see_the_same_public_names():
    tree = ast.parse((SOURCE / "__init__.py").read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    homes = {name.asname: node.module for node in imports for name in node.names if name.asname}
    assert sorted(homes) == dir(securefed)
    assert callable(securefed.audit)
    for name in homes.keys() - {"audit"}:
        assert getattr(securefed, name) is getattr(sys.modules[homes[name]], name)


@pytest.mark.parametrize("name", securefed.__all__)
def test_a_public_name_has_a_signature_that_tools_can_read(name):
    public = getattr(securefed, name)
    functions = (
        dict(inspect.getmembers(public, inspect.isfunction)) if isinstance(public, type) else {"": public}
    )
    for function in filter(callable, functions.values()):
        assert str(inspect.signature(function)).startswith("(")
