"""The commands of samples/mqtt_to_kafka, as its page has them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.protocols.serving import wired
from tests.test_docs import ROOT, blocks

SAMPLE = ROOT / "samples/mqtt_to_kafka"
HAS_CLIENTS = shutil.which("mosquitto_pub") and shutil.which("kcat")


@pytest.mark.brokers
@pytest.mark.skipif(not (HAS_CLIENTS or os.environ.get("CI")), reason="install mosquitto-clients and kcat")
def test_mqtt_in_sql_and_kafka_out(tmp_path):
    shutil.copy(SAMPLE / "mqtt_to_kafka.sql", tmp_path)
    (commands,) = blocks(SAMPLE / "README.md", "sh")
    with wired(tmp_path, "mqtt", "kafka") as server:
        for written, actual in {"1883": server.ports["mqtt"], "9092": server.ports["kafka"], "data": "d"}.items():
            commands = re.sub(rf"(?<=[ :]){written}\b", str(actual), commands)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "capture_output": True, "text": True}
        done = subprocess.run(["sh", "-ec", commands], timeout=60, **options)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith(blocks(SAMPLE / "README.md", "text")[-1])
