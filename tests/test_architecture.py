"""Every path, class, member and thread that the architecture page names exists."""

import ast
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/internals/architecture.md").read_text("utf-8")
PACKAGES = [ROOT / "rsqldb", *(ROOT / name / f"rsqldb_{name}" for name in ("cli", "server", "engine", "storage"))]


def quoted(text, pattern):
    found = set(re.findall(rf"`({pattern})`", text))
    assert found
    return found


def section(title):
    return PAGE.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


@cache
def sources():
    return [path.read_text("utf-8") for package in PACKAGES for path in package.rglob("*.py")]


def members_by_class():
    members = defaultdict(set)
    for source in sources():
        for kind in ast.parse(source).body:
            if isinstance(kind, ast.ClassDef):
                names = members[kind.name]
                names.update(node.name for node in kind.body if isinstance(node, ast.FunctionDef))
                for node in ast.walk(kind):
                    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                        names.add(node.id if isinstance(node, ast.Name) else node.attr)
    return members


def test_its_paths_exist():
    folders = {package.parent for package in PACKAGES}
    paths = quoted(PAGE.replace(section("Packages"), ""), r"[\w.]*/[\w./]*")
    assert {path for path in paths if not any((folder / path).exists() for folder in folders)} == set()


def test_the_layers_of_each_package_exist():
    rows = [re.findall(r"`(\S+(?:/|\.py))`", row) for row in section("Packages").splitlines() if row.startswith("| `")]
    assert {ROOT / package for package, *_ in rows} == set(PACKAGES)
    assert [layer for package, *layers in rows for layer in layers if not (ROOT / package / layer).exists()] == []


def test_its_classes_and_their_members_exist():
    members = members_by_class()
    named = [name.partition(".") for name in quoted(PAGE, r"[A-Z][a-z]\w*(?:\.\w+)?")]
    assert [kind for kind, _, _ in named if kind not in members] == []
    assert [(kind, member) for kind, _, member in named if member and member not in members[kind]] == []


def test_its_threads_exist():
    names = {re.sub("NAME|rsqldb ", "", name) for name in quoted(section("Threads"), r"[a-zN][\w -]+")}
    text = "".join(sources())
    assert {name for name in names if not re.search(rf'["}} ]{name.strip()}["{{ ]', text)} == set()
