"""python -m torchdag.caffe script.py: run a pycaffe script as it is."""

import argparse
import os
import runpy
import sys

from torchdag.caffe import install


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m torchdag.caffe", description="Run a script in which `import caffe` gives torchdag.caffe."
    )
    parser.add_argument("--allow-python", action="store_true", help="let Python layers import their modules")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="script.py ...", help="with its own arguments")
    args = parser.parse_args()
    if not args.command:
        parser.error("give the path of a script.")
    if not os.path.isfile(script := args.command[0]):
        parser.error(f"there is no file {script}.")
    install(allow_python=args.allow_python)
    sys.argv = args.command
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))  # as `python script.py` does
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
