"""Runs an unchanged script with `install()` in effect."""

import argparse
import os
import runpy
import sys

from indexed.compat import install

parser = argparse.ArgumentParser(
    prog="python -m indexed.compat",
    description="Run a script with Megatron's data modules served by indexed.",
)
parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
parser.add_argument("script", metavar="SCRIPT")
parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS")
# Only our own words are parsed, since argparse would drop a `--` from the script's.
own = 3 if sys.argv[1:2] == ["-m"] else 2
args = parser.parse_args(sys.argv[1:own])
if not (args.is_module or os.path.isfile(args.script)):
    parser.error(f"{args.script} is not a file")

sys.argv[:own] = [args.script]
install()
if args.is_module:
    runpy.run_module(args.script, run_name="__main__", alter_sys=True)
else:
    # Python would have put the script's folder first. The current one stays last, for a plain clone.
    if sys.path[0] == os.getcwd():
        sys.path.append(sys.path.pop(0))
    sys.path.insert(0, os.path.dirname(os.path.realpath(args.script)))
    runpy.run_path(args.script, run_name="__main__")
