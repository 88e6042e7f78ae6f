"""Commands that run Java with a broker's jars: the broker's own programs, or small ones of ours."""

import hashlib
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tools.brokers import jars

# These halve what a start costs, and slow a long run down: benchmarks leave them out.
_CHEAP_FLAGS = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xms64m", "-Xmx768m", "-XX:-UsePerfData"]
_OPENED = ["java.io", "java.lang", "java.nio", "java.util", "java.util.zip", "jdk.internal.misc", "jdk.internal.ref"]
_OPENED += ["jdk.internal.platform", "sun.net", "sun.nio.ch"]
_FLAGS = [
    *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _OPENED),
    "--add-opens=java.management/sun.management=ALL-UNNAMED",
    "-Djava.net.preferIPv4Stack=true",
    "-Dfile.encoding=UTF-8",
    "-Dcom.rocketmq.remoting.client.connect.timeout=60000",  # A cold JVM on a busy machine needs more than 3 s.
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
]


def class_path(name: str) -> str:
    return f"{Path(__file__).resolve().with_name('resources')}:{jars.folder(name)}/*"


def command(
    name: str,
    main: str,
    *arguments: object,
    sources: Sequence[Path] = (),
    cheap: bool = True,
    flags: Sequence[str] = (),
) -> list[str]:
    """Runs the class `main`, which is in the jars of the broker `name` or in `sources`."""
    path = class_path(name) + (f":{compiled(name, sources)}" if sources else "")
    home = jars.CACHE / "home"
    home.mkdir(exist_ok=True)
    # Java looks up its own host's name. With a file of hosts it asks no name server.
    hosts = home / f"hosts-{socket.gethostname()}"
    if not hosts.exists():
        hosts.write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
    places = [f"-Duser.home={home}", f"-Drocketmq.home.dir={home}", f"-Djdk.net.hosts.file={hosts}"]
    return ["java", *_FLAGS, *(_CHEAP_FLAGS if cheap else []), *places, *flags, "-cp", path, main, *map(str, arguments)]


def run(
    name: str,
    main: str,
    *arguments: object,
    sources: Sequence[Path] = (),
    flags: Sequence[str] = (),
    timeout_s: float = 120,
) -> str:
    """What the program prints, on standard output and then on standard error. It must succeed."""
    done = subprocess.run(
        command(name, main, *arguments, sources=sources, flags=flags),
        capture_output=True,
        encoding="utf-8",
        timeout=timeout_s,
    )
    if done.returncode:
        raise RuntimeError(f"{main} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def compiled(name: str, sources: Sequence[Path]) -> Path:
    """The folder with the sources' classes. They are compiled once, and again when they change."""
    content = b"\0".join([str(jars.ARTIFACTS[name]).encode(), *(Path(source).read_bytes() for source in sources)])
    classes = jars.CACHE / "classes" / hashlib.sha256(content).hexdigest()[:16]
    if not classes.exists():
        classes.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=classes.parent) as scratch:
            options = [*(f"-J{flag}" for flag in _CHEAP_FLAGS), "-proc:none", "-nowarn", "-encoding", "UTF-8"]
            subprocess.run(["javac", *options, "-cp", class_path(name), "-d", f"{scratch}/out", *sources], check=True)
            with suppress(OSError):  # Another process has compiled them meanwhile.
                Path(scratch, "out").rename(classes)
    return classes
