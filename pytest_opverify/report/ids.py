"""A test's id, and the other spellings of it that stored files may hold.

The id of a test in an installed package begins with the path inside that package. pytest itself
would begin it at the root directory or at the argument, and did before release 0.13.
"""

from __future__ import annotations

import re

OURS = "pytest_opverify/"
CATALOG = f"{OURS}catalog/test_operators.py"

_INSTALLED = re.compile(rf"(?:[^:]*/)?(?:site|dist)-packages/|[^:]*/(?={OURS})")
_GROUP = re.compile(r"@[^\]/@]*$")
_OF_THE_CATALOG = re.compile(r"[^:]*::(\w+)::test_(?:check|explore|check_grad)\[")


def from_package(test: str) -> str:
    """Without the folders that a package was installed into."""
    found = _INSTALLED.match(test)
    return test[found.end() :] if found else test


def without_group(test: str) -> str:
    """xdist's `--dist=loadgroup` ends an id with the name of its group."""
    return _GROUP.sub("", test) if "@" in test else test


def spellings(test: str) -> list[str]:
    """The id, and then with ever less of its file's path, down to none."""
    file, separator, name = test.partition("::")
    folders = file.split("/")
    return ["/".join(folders[start:]) + separator + name for start in range(len(folders) + 1)]


def current_id(test: str, operator: str) -> str:
    """For an id in a report of version 1."""
    found, test = _OF_THE_CATALOG.match(test), from_package(without_group(test))
    whole = f"{CATALOG}::{test.partition('::')[2]}"
    return whole if found and found[1] == operator and test in spellings(whole) else test
