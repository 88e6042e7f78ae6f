"""Stores on simulated disks that copy one another by plain calls."""

from rsqldb_storage.replication import leading
from rsqldb_storage.replication.following import Follower
from rsqldb_storage.settings import StoreConfig
from rsqldb_storage.store import Store
from tests.storage.simulated_disk import Clock, SimulatedDisk

CONFIG = StoreConfig(engines={"commitlog": {"segment_bytes": 4096}})


class Copy:
    def __init__(self, name, clock=None, seed=0):
        self.name, self.clock, self.disk = name, clock or Clock(), SimulatedDisk(seed)
        self.open()

    def open(self, folder="/data"):
        self.store = Store(folder, CONFIG, disk=self.disk, clock=self.clock, background=False)
        self.role = self.store.role
        self.follower = None if self.role.leads else Follower(self.store, self.name)

    def reopen(self):
        self.store.close()
        self.open()

    def follow(self, leader, *, synchronous=False):
        """By default, a new leader is made asynchronous, so that one thread can take turns with its follower."""
        if not (synchronous or leader.role.is_replicated):
            leader.role.begin_leading(is_alone=False)
            leader.role.change(lambda state: state._replace(is_synchronous=False))
        self.role.follow(leader.name)
        self.reopen()
        return self

    def promote(self):
        self.role.promote()
        self.reopen()

    def fetch(self, leader, max_bytes=leading.STRETCH_BYTES, **asking):
        """True once there was nothing more."""
        answer = leading.answer(leader.role, self.follower.ask(**asking), max_bytes=max_bytes)
        self.follower.take(answer, leader.name)
        if self.follower.must_reopen:
            self.reopen()
        return answer.terms is None and not answer.stretch.data

    def catch_up(self, leader, **asking):
        while not self.fetch(leader, **asking):
            pass

    def set_aside(self):
        """The stores in which it has kept what it dropped."""
        folders = [self.store.folder / "diverged" / name for name in self.disk.names(self.store.folder / "diverged")]
        for folder in folders:
            with Store(folder, disk=self.disk, clock=self.clock, background=False) as store:
                yield store
