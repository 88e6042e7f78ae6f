import json
import runpy
from pathlib import Path

from fastapi.testclient import TestClient

HERE = Path(__file__).parent


def test_the_job_alone(rsqldb_job):
    job = rsqldb_job("traffic.sql")
    job.feed("visits", [{"page": "/"}, {"page": "/shop", "referrer": ""}])
    job.expect("traffic", [{"site": "direct", "visits": 2}])


def test_the_counts_outlast_a_restart(tmp_path, monkeypatch):
    monkeypatch.chdir(HERE)
    monkeypatch.setenv("TRAFFIC_DATA", str(tmp_path))
    app = runpy.run_path(str(HERE / "app.py"))["app"]
    for start in (1, 2):
        with TestClient(app) as client:
            for line in (HERE / "visits.jsonl").read_text("utf-8").splitlines():
                assert client.post("/visits", json=json.loads(line)).status_code == 202
            assert client.get("/traffic").json()[0] == {"site": "example.org", "visits": 2 * start}
