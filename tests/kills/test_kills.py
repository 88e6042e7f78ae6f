from tests.kills.trial import run_trial


def test_killed_jobs_write_what_undisturbed_ones_do(tmp_path):
    run_trial(tmp_path, seed=1, kills=4)
