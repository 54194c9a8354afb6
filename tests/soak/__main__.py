"""python -m tests.soak [--seconds N]: mixed work on a server that keeps being killed."""

import argparse
import sys

from tests.soak.run import soak

parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
parser.add_argument("--seconds", type=float, default=60, help="how long to work (default 60)")
parser.add_argument("--processes", type=int, default=3, help="how many workers (default 3)")
parser.add_argument("--seed", type=int, default=0, help="seeds the mix of work and the kills")
report = soak(**vars(parser.parse_args()))
print(*report.facts, *(f"FAILED: {problem}" for problem in report.problems[:50]), sep="\n")
sys.exit(bool(report.problems))
