"""The examples of the README and the docs run, and their links lead somewhere."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import rsqldb
from rsqldb.common.config import load_config
from rsqldb_server.config import read_settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


def pages_with(language):
    return [pytest.param(page, id=name_of(page)) for page in PAGES if blocks(page, language)]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", pages_with("sql"))
def test_sql_examples(page, scratch):
    with rsqldb.connect() as db:
        for block in blocks(page, "sql"):
            db.execute(block)
        assert not db.query("SELECT job FROM sys.jobs WHERE error IS NOT NULL")


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples(page, scratch):
    Path("example.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    done = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", pages_with("toml"))
def test_config_examples(page, tmp_path):
    """Each passes the checks that a server makes of its config file as it starts."""
    for block in blocks(page, "toml"):
        if "project" not in tomllib.loads(block):  # That is a part of a package's pyproject.toml.
            (tmp_path / "rsqldb.toml").write_text(block, "utf-8")
            read_settings(load_config(None, tmp_path), {})


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / path for path in re.findall(r"\]\(([^)]*)\)", index.read_text("utf-8"))}
    assert set(index.parent.rglob("*.md")) - listed == {index}
