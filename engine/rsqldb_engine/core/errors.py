"""The errors that stop a job."""

from rsqldb_storage.errors import Error


class JobError(Error):
    """A job cannot go on."""


class DataLossError(JobError):
    """Input that a job needs is gone. The job can be told to continue from `resume`, a position in the same shard."""

    def __init__(self, text: str, resume: object) -> None:
        super().__init__(text)
        self.resume = resume


class StepCancelledError(JobError):
    """A job that was told to stop has given up its step between two pieces. Its next run does the step again."""


class RejectError(JobError):
    """A row was rejected, and the job was told to stop at the first."""


class PauseError(RejectError):
    """A job met more rejects than it was allowed."""
