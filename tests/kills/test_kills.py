import pytest

from tests.kills.trial import JOBS, run_trial


@pytest.mark.parametrize("job", JOBS)
def test_a_killed_job_writes_what_an_undisturbed_one_does(job, tmp_path):
    run_trial(tmp_path, job, seed=1, kills=2)
