import os
import subprocess
import sys

import rsqldb

PROGRAM = """
import rsqldb
db = rsqldb.connect("data")
db.execute("CREATE TABLE t (k STRING); CREATE TABLE counts AS SELECT k, COUNT(*) AS n FROM t GROUP BY k")
db.produce("t", [{"k": "a"}] * 200_000)
"""


def test_a_program_that_never_closes_its_connection_leaves_its_jobs_whole(tmp_path):
    ended = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert ended.stderr == ""
    with rsqldb.connect(tmp_path / "data") as db:
        assert list(db.query("SELECT status FROM sys.jobs")) == [("waiting",)]
        assert list(db.query("SELECT * FROM counts")) == [("a", 200_000)]


def test_a_first_job_may_compile_its_kernels_while_the_program_ends(tmp_path):
    program = PROGRAM.replace("""[{"k": "a"}] * 200_000""", """['{"k": "a"}']""")
    cold = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    ended = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=cold, capture_output=True, text=True)
    assert ended.returncode == 0
    assert [line.split(",")[0] for line in ended.stderr.splitlines()] == ["Compiling for this machine"]
