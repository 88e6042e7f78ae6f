import pytest

from rsqldb_engine.state import arrays, block, liveness, merging, run, run_file, searching, shelf
from rsqldb_engine.state.disk import StateDisk


@pytest.fixture
def miniature(monkeypatch):
    """Sizes so small that a few hundred rows make many runs, blocks, parts and pages."""
    monkeypatch.setattr(merging, "TINY_ROWS", 4)
    monkeypatch.setattr(merging, "SMALL_ROWS", 32)
    monkeypatch.setattr(merging, "CHUNK_BYTES", 3000)
    monkeypatch.setattr(run, "_MANY_PROBES", 2)
    monkeypatch.setattr(block, "_FEW_ROWS", 32)
    monkeypatch.setattr(arrays, "_FEW", 8)
    monkeypatch.setattr(run_file, "BLOCK_BYTES", 1500)
    monkeypatch.setattr(searching, "_PINNED_BLOCKS", 2)
    monkeypatch.setattr(shelf, "PART_BYTES", 2000)
    monkeypatch.setattr(liveness, "PAGE_ROWS", 64)


@pytest.fixture
def disk(tmp_path):
    disk = StateDisk(tmp_path / "state")
    yield disk
    disk.close()
