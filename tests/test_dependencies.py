"""Every third-party package that nearshot imports is declared in pyproject.toml."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT_DIRECTORY = Path(__file__).parent.parent


def find_imported_packages():
    packages = set()
    for path in (PROJECT_DIRECTORY / "nearshot").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                packages.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                packages.add(node.module.partition(".")[0])
    return packages - sys.stdlib_module_names - {"nearshot"}


def test_every_imported_package_is_declared():
    configuration = tomllib.loads((PROJECT_DIRECTORY / "pyproject.toml").read_text())
    requirements = (
        configuration["project"]["dependencies"] + configuration["dependency-groups"]["gpu"]
    )
    for extra_requirements in configuration["project"]["optional-dependencies"].values():
        requirements += extra_requirements
    declared = {canonicalize_name(Requirement(line).name) for line in requirements}

    distributions_by_package = packages_distributions()
    undeclared = []
    for package in sorted(find_imported_packages()):
        distributions = distributions_by_package.get(package, [package])
        if declared.isdisjoint(map(canonicalize_name, distributions)):
            undeclared.append(package)
    assert undeclared == []
