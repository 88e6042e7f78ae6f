"""The execution environment of pipelines: the store that has their topics, and the storage of their state."""

import threading
import tomllib
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from rsqldb_engine.api.errors import PipelineError
from rsqldb_engine.runtime.options import CheckpointStorage
from rsqldb_engine.runtime.rejects.rejects import RejectsTopic
from rsqldb_engine.state.backend.rocksdb import RocksDbBackend
from rsqldb_storage.errors import SettingError
from rsqldb_storage.opening import open_store
from rsqldb_storage.protocol import DatabaseStore
from rsqldb_storage.settings import StoreConfig
from rsqldb_storage.store import Store

REJECTS_TOPIC = "sys.rejects"


@dataclass(frozen=True)
class OpenEnvironment:
    """An environment's store and state backend, while they are open."""

    store: DatabaseStore
    storage: CheckpointStorage | None
    """Where checkpoints are stored. None without a data folder."""

    @property
    def rejects(self) -> RejectsTopic:
        return RejectsTopic(self.store, REJECTS_TOPIC)


@dataclass(eq=False)
class Environment:
    """Opens a data folder on demand, so a pipeline that is not running holds no folder and needs no closing."""

    open: Callable[[], AbstractContextManager[OpenEnvironment]]
    kept: bool
    catch_up_writers: Callable[[Collection[str]], None] = lambda inputs: None
    """Waits for the other jobs that write these topics or paths."""
    runs: dict[object, Callable[[], None]] = field(default_factory=dict)
    """For each running job, the function that ends it. A durable job stands under its name."""

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._closing = ExitStack()
        self._closed = False

    def close(self) -> None:
        """For whoever is about to close the store."""
        self._closed = True
        for end in list(self.runs.values()):
            end()

    @contextmanager
    def use(self) -> Iterator[OpenEnvironment]:
        with self._lock:
            if self._closed:
                raise PipelineError("the connection is closed")
            if not self._users:
                self._opened = self._closing.enter_context(self.open())
            self._users += 1
        try:
            yield self._opened
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._closing.close()


_folders: WeakValueDictionary[Path, Environment] = WeakValueDictionary()
_folders_lock = threading.Lock()


def environment_at(folder: Path | None) -> Environment:
    """The environment of a folder. The pipelines of a process share it, as only one store may hold a folder."""
    if folder is None:
        opened = OpenEnvironment(Store(background=False), None)
        return Environment(lambda: nullcontext(opened), kept=False)
    folder = folder.resolve()
    with _folders_lock:
        return _folders.setdefault(folder, Environment(partial(_open_folder, folder), kept=True))


@contextmanager
def _open_folder(folder: Path) -> Iterator[OpenEnvironment]:
    with open_store(folder, _store_config(folder / "rsqldb.toml")) as store:
        disk = RocksDbBackend(folder / "state")
        try:
            yield OpenEnvironment(store, CheckpointStorage(store, disk))
        finally:
            disk.close()


def _store_config(file: Path) -> StoreConfig | None:
    if not file.is_file():
        return None
    try:
        return StoreConfig.from_mapping(tomllib.loads(file.read_text("utf-8-sig")).get("message_storage", {}))
    except (OSError, ValueError, SettingError) as error:
        raise PipelineError(f"{file}: {error}") from None
