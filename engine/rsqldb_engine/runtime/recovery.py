"""Finding where a kept job stands, from its checkpoint and its step log."""

from collections.abc import Sequence

from rsqldb_engine.errors import JobError
from rsqldb_engine.runtime.cursor import Cursor, Progress
from rsqldb_engine.runtime.step_log import StepLog, pack, unpack
from rsqldb_engine.state.job_state import JobState


def checkpoint_note(log: StepLog, progress: Progress) -> bytes:
    """What a checkpoint holds beside the operators' state."""
    return pack("checkpoint", (log.job_id, log.mark.generation, progress.to_plain()))


def restore(job: str, log: StepLog, state: JobState, source_names: Sequence[str]) -> Progress:
    """The progress that goes with the state. State that an earlier life of the job left behind is dropped."""
    mark = log.mark
    if state.restored is not None:
        _, (job_id, generation, plain) = unpack(state.restored, job)
        progress = Progress.from_plain(plain)
        if (job_id, generation) == (log.job_id, mark.generation) and progress.step >= mark.progress.step:
            return _checked(job, log, progress, source_names)
    if mark.has_state:
        raise JobError(f"the state of job '{job}' is neither in its folder nor in its topic; rebuild the job")
    state.clear()
    return _checked(job, log, mark.progress._replace(cursors=match(mark.progress.cursors, source_names)), source_names)


def match(cursors: Sequence[Cursor], source_names: Sequence[str]) -> tuple[Cursor, ...]:
    """A cursor for each name. A source that is read more often than before shares the last of its cursors."""
    matched = []
    for place, name in enumerate(source_names):
        same = [cursor for cursor in cursors if cursor.name == name]
        earlier = source_names[:place].count(name)
        matched.append(same[min(earlier, len(same) - 1)].copy() if same else Cursor(name))
    return tuple(matched)


def _checked(job: str, log: StepLog, progress: Progress, source_names: Sequence[str]) -> Progress:
    counts = {len(progress.cursors), *(len(record.moves) for record in log.steps)}
    if counts != {len(source_names)}:
        raise JobError(f"job '{job}' was started with other sources than it has now; rebuild it, or start it afresh")
    for cursor, name in zip(progress.cursors, source_names, strict=True):
        cursor.name = name
    return progress
