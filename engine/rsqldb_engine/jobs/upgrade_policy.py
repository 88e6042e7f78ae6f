"""What becomes of a stored job whose definition has changed. SQL jobs and pipelines share these choices."""

from collections.abc import Sequence
from typing import Literal

from rsqldb_engine.runtime.log import job_reset, staged_rows
from rsqldb_engine.runtime.options import CheckpointStorage

Upgrade = Literal["keep", "rebuild", "afresh"]
OnChange = Literal["refuse", "keep", "rebuild", "afresh"]


def choose(choice: OnChange, *, can_keep: bool) -> Upgrade | None:
    """None if the change is refused. `can_keep` says whether the new definition can use the old one's state."""
    return None if choice == "refuse" or (choice == "keep" and not can_keep) else choice


def describe_choices(*, can_keep: bool) -> str:
    """For the message of a refusal."""
    keep = "continue with its state and positions" if can_keep else "not possible: its inputs or its state changed"
    return (
        f"  'keep'     {keep}\n"
        "  'rebuild'  read its input again to rebuild its state, without writing old output again\n"
        "  'afresh'   read its input again, and write all output again"
    )


def apply(upgrade: Upgrade, job: str, storage: CheckpointStorage, staged: Sequence[int] = ()) -> None:
    """Prepare the stored state of a job that is not running. Doing it twice, as after a crash, does no harm.

    The `staged` sinks, by rank, will be brought to the whole new result.
    """
    if upgrade == "rebuild":
        job_reset.rebuild(job, storage, staged)
    elif upgrade == "afresh":
        job_reset.forget(job, None, storage)
        if staged:
            staged_rows.begin(storage.store, job, 0, staged)
