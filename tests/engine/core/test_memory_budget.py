import mmap

import pytest

from rsqldb_engine.core.crash_counter import CrashCounter
from rsqldb_engine.core.memory import MemoryBudget, MemoryLimitError, machine_bytes

GIB = 1 << 30


def test_small_states_stay_whole_and_large_ones_split_the_rest():
    budget, told = MemoryBudget(), []
    with budget.limited_to(GIB):
        small, large, larger = shares = [budget.open_share() for _ in range(3)]
        large.want(GIB)
        assert large.allowance_bytes() == budget.state_bytes
        large.held_bytes, large.on_pressure = budget.state_bytes, lambda: told.append("spill")
        small.want(1000)
        larger.want(5 * GIB)
        assert larger.allowance_bytes() == (budget.state_bytes - 1000) // 2
        assert told == ["spill"]
        assert small.allowance_bytes() >= 1000
        for share in shares[:2]:
            share.close()
        assert larger.allowance_bytes() == budget.state_bytes


def test_steps_shrink_while_many_are_at_work():
    budget = MemoryBudget()
    with budget.limited_to(GIB):
        alone = budget.batch_bytes
        for _ in range(8):
            budget.open_share().set_busy(True)
        assert budget.batch_bytes == alone // 8


def test_the_lowest_limit_holds_while_it_is_set():
    budget = MemoryBudget()
    with budget.limited_to(GIB):
        with budget.limited_to(2 * GIB), pytest.raises(MemoryLimitError, match="a sort would take more than 256 MiB"):
            budget.require(GIB // 3, "a sort")
        budget.require(GIB // 4, "a sort")
    assert budget.limit_bytes == machine_bytes() // 2


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b\n", {"a/b/memory.max": "max\n", "a/memory.max": "1048576\n"}),
        ("0::/hidden\n", {"memory.max": "1048576\n"}),
        ("5:cpu:/x\n4:memory:/docker/1\n", {"memory/memory.limit_in_bytes": "1048576\n"}),
    ],
)
def test_a_cgroup_lowers_the_machines_memory(tmp_path, membership, files):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine_bytes(tmp_path) == 1 << 20
    assert machine_bytes(tmp_path / "nothing") > mmap.PAGESIZE << 10


def test_only_deaths_in_a_step_that_is_never_passed_add_up(tmp_path):
    def restarted():
        return CrashCounter(tmp_path / "crashes")

    counter = restarted()
    for job in ("stuck", "slow", "idle"):
        counter.enter(job, 7)
    counter.leave("idle")
    counter = restarted()
    assert [counter.crashes(job) for job in ("stuck", "slow", "idle")] == [1, 1, 0]
    for job, passed in (("stuck", 6), ("slow", 7)):
        counter.enter(job, passed)
        counter.passed(job, passed)
        counter.enter(job, passed + 1)
    counter = restarted()
    assert [counter.crashes(job) for job in ("stuck", "slow")] == [2, 1]
    counter.enter("stuck", 7)
    counter.close()
    assert restarted().crashes("stuck") == 2
