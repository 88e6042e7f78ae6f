"""Requests generated from the OpenAPI description meet no server error."""

import os
import subprocess
import sys
from pathlib import Path

from tests.server.serving import served

EXAMPLES = os.environ.get("RSQLDB_TEST_EXAMPLES", "8")
CONFIG = """
[[operations]]
include-method = "GET"
parameters = { "query.follow" = false }  # Such a reply never ends.

[dictionaries.names]
values = ["t", "o"]

[parameters]
"path.topic" = { dictionary = "names", probability = 0.7 }
"path.job" = { dictionary = "names", probability = 0.7 }
"""


def test_schemathesis_finds_no_server_error(tmp_path, caplog):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    with served(tmp_path) as api:
        api.submit("CREATE TABLE t (v INT); CREATE TABLE o AS SELECT * FROM t; INSERT INTO t VALUES (1)")
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{api.url}/api/v1/openapi.json"]
        options = f"--checks not_a_server_error,response_schema_conformance --max-examples {EXAMPLES} --seed 1"
        options += " --phases examples,fuzzing --generation-database none --no-shrink"
        options += " --suppress-health-check too_slow --request-timeout 60"  # The machine may be busy.
        env = os.environ | {"PYTHONHASHSEED": "0"}
        result = subprocess.run([*command, *options.split()], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "met a bug" not in caplog.text
