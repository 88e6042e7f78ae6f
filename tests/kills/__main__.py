"""Kill real processes many times: python -m tests.kills [--kills 200] [--seed N]"""

import argparse
import random
import tempfile
from pathlib import Path

from tests.kills.trial import run_trial

KILLS_PER_TRIAL = 10


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.kills")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    arguments = parser.parse_args()
    for done in range(0, arguments.kills, KILLS_PER_TRIAL):
        kills, seed = min(KILLS_PER_TRIAL, arguments.kills - done), arguments.seed + done
        print(f"seed {seed}, {kills} kills: ", end="", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            print(f"exact; {run_trial(Path(folder), seed, kills)} left steps to replay")


if __name__ == "__main__":
    main()
