"""A cache of the most recently read blocks of the runs on disk."""

from collections import OrderedDict

from rsqldb_engine.state.runs.block import Block
from rsqldb_engine.state.runs.disk.run_file import RunFile


class BlockCache:
    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.size_bytes = 0
        self._blocks: OrderedDict[tuple[bytes, int], Block] = OrderedDict()

    def get(self, file: RunFile, number: int) -> Block:
        key = file.id, number
        if key in self._blocks:
            self._blocks.move_to_end(key)
            return self._blocks[key]
        block = self._blocks[key] = file.read(number)
        self.size_bytes += block.size_bytes
        while self.size_bytes > self.capacity_bytes:
            self.size_bytes -= self._blocks.popitem(last=False)[1].size_bytes
        return block

    def forget(self, file: RunFile) -> None:
        for key in [key for key in self._blocks if key[0] == file.id]:
            self.size_bytes -= self._blocks.pop(key).size_bytes
