"""Real servers on free loopback ports: in this process, which is quick, or as a process of their own."""

import json
import re
import subprocess
import time
from contextlib import contextmanager

import httpx

from rsqldb_server.server import serving
from tests.cli.command import COMMAND


class Api:
    def __init__(self, url, service=None):
        self.url, self.service = url, service
        self.http = httpx.Client(base_url=url, timeout=60, verify=False)

    def call(self, method, path, status=200, **parts):
        reply = self.http.request(method, f"/api/v1{path}", **parts)
        assert reply.status_code == status, reply.text
        return reply.json() if reply.content and reply.headers.get("content-type") == "application/json" else reply.text

    def get(self, path, status=200, **params):
        return self.call("GET", path, status, params=params)

    def post(self, path, body="", status=200, **params):
        return self.call("POST", path, status, content=body, params=params)

    def submit(self, sql, **params):
        return self.post("/scripts", sql, wait=True, **params)

    def refusal(self, sql, status=400, **params):
        return self.post("/scripts", sql, status, **params)["error"]["message"]

    def query(self, sql, **params):
        return [tuple(row.values()) for row in self.post("/query", sql, **params)["rows"]]

    def produce(self, topic, *rows, **params):
        return self.post(f"/topics/{topic}/messages", "".join(f"{json.dumps(row)}\n" for row in rows), **params)

    def java(self, route, body="", **params):
        reply = self.http.post(f"/rsqldb/{route}", content=body, params=params)
        assert reply.status_code == 200
        return reply.json()


@contextmanager
def served(folder, config=None, **flags):
    """The data folder is `folder/d`."""
    if config:
        (folder / "server.toml").write_text(config)
    with serving(folder / "d", config and folder / "server.toml", {"port": 0, **flags}) as server:
        api = Api(server.url, server.service)
        with api.http:
            yield api


class Process(Api):
    def __init__(self, folder, *options, prefix=()):
        self.log = folder / "serve.log"
        with self.log.open("w") as log:
            command = [*prefix, *COMMAND, "serve", "--data", "d", "--port", "0", *options]
            self.process = subprocess.Popen(command, cwd=folder, stderr=log)
        until(lambda: self.process.poll() is not None or "serving" in self.log.read_text())
        assert self.process.poll() is None, self.log.read_text()
        super().__init__(re.search(r"http\S+", self.log.read_text())[0])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.http.close()


def until(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, "it never happened"
        time.sleep(0.02)
    return result
