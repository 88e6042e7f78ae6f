"""The samples' own tests pass, under `rsqldb test` and pytest, as do the examples of docs/reference/testing.md."""

import shutil
import subprocess
import sys

from rsqldb.testing.files import find_files, read_cases
from tests.cli.command import Command
from tests.test_docs import ROOT, blocks

SAMPLES = ROOT / "samples"
CASES = sum(len(read_cases(file)) for file in find_files(SAMPLES))


def test_under_the_command(tmp_path):
    outcome = Command(tmp_path)("test", str(SAMPLES))
    assert (outcome.status, outcome.out.splitlines()[-1]) == (0, f"{CASES} passed"), outcome.out


def test_under_pytest(tmp_path):
    page = ROOT / "docs/reference/testing.md"
    shutil.copytree(SAMPLES, tmp_path / "samples")
    (tmp_path / "page.rsqltest").write_text(blocks(page, "rsqltest")[0], "utf-8")
    (tmp_path / "test_page.py").write_text(blocks(page, "python")[0], "utf-8")
    done = subprocess.run([sys.executable, "-m", "pytest", "-v"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    passed = [line for line in done.stdout.splitlines() if " PASSED " in line]
    assert sum(".rsqltest::" in line for line in passed) == CASES + 1
    assert any("test_page.py" in line for line in passed) and any("test_app.py" in line for line in passed)


def test_the_readme_names_every_sample():
    readme = (SAMPLES / "README.md").read_text("utf-8")
    assert all(f"]({folder.name})" in readme for folder in SAMPLES.glob("[a-z]*/"))
