"""The lower bounds that we publish are the versions that `make lowest` runs."""

from configparser import ConfigParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def versions(lines, operator):
    """By name: the version after that operator, or None."""
    found = {}
    for requirement in (Requirement(line) for line in lines if line and line[0] != "#"):
        if not requirement.marker or requirement.marker.evaluate({"python_version": "3.11"}):
            given = (Version(s.version) for s in requirement.specifier if s.operator == operator)
            found[requirement.name.lower()] = next(given, None)
    return found


def test_each_dependency_is_pinned_at_its_lower_bound():
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lists = setup["options"]["install_requires"], *setup["options.extras_require"].values()
    bounds = versions("\n".join(lists).splitlines(), ">=")
    # It is only data, and any release serves.
    assert bounds.pop("tzdata") is None
    assert None not in bounds.values()
    pins = versions((ROOT / "tests/requirements-lowest.txt").read_text().splitlines(), "==")
    assert {name: pins.get(name) for name in bounds} == bounds
