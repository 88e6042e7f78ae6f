"""Run the simulation for many seeds: python -m tests.simulation [--seeds 2000] [--first 0] [--processes N]"""

import argparse
import logging
import multiprocessing
import os
import sys
import time
import traceback

# The batches are tiny, so a process for each core does better than Polars's threads.
os.environ.setdefault("POLARS_MAX_THREADS", "1")

from tests.simulation.simulation import scenario_name, simulate


def outcome(seed):
    logging.disable(logging.WARNING)  # The store warns of each torn tail and full disk.
    try:
        return simulate(seed), None
    except Exception:
        return 0, f"seed {seed} ({scenario_name(seed)}) failed:\n{traceback.format_exc(limit=-4)}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--seeds", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    began, crashes, failures = time.monotonic(), 0, 0
    with multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
        for crashed, failure in pool.imap(outcome, range(arguments.first, arguments.first + arguments.seeds), 8):
            crashes += crashed
            if failure:
                failures += 1
                print(failure, flush=True)
    took_s = time.monotonic() - began
    print(f"{arguments.seeds - failures} seeds passed, {failures} failed; {crashes} crashes mid-write; {took_s:.0f} s")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
