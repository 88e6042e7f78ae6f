"""Faults that stop a job."""

from rsqldb_storage.errors import Error


class JobError(Error):
    """A job cannot go on."""
