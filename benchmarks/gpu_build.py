"""Builds and loads the native libraries, and checks that our kernels serve the device.

    python benchmarks/gpu_build.py [--device cpu]
    python benchmarks/gpu_build.py --link

`--link` needs no GPU. It builds for sm_80 and sm_90, and runs no kernel.
"""

import argparse
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from torchdag.kernels import extension
from torchdag.kernels.build import Recipe, cuda_recipe
from torchdag.kernels.cache import load_library


def fallback(device: torch.device) -> str | None:
    """What would run on torch's kernels in place of ours. Tests and timings would then say nothing about ours."""
    if not extension.has_kernels(device):
        return f"Our library for {device.type} is not loaded, so torch's kernels stand in."
    if device.type == "cuda" and not extension.can_fuse(device):
        return "Generated kernels do not work, so torch's kernels stand in."
    return None


def check_registered(recipe: Recipe) -> None:
    """An op whose kernel the dispatcher lacks runs as its twin, silently."""
    ops = [op for path in recipe.sources for op in re.findall(r'\bimpl\(\s*"(\w+)"', path.read_text("utf-8"))]
    missing = [op for op in ops if not torch._C._dispatch_has_kernel_for_dispatch_key(f"torchdag::{op}", "CUDA")]
    if missing or not ops:
        sys.exit(f"Error: the dispatcher has no CUDA kernel for {', '.join(missing) or 'any op'}.")
    print(f"Registered for CUDA: {', '.join(ops)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--link", action="store_true")
    args = parser.parse_args()

    makers = extension._RECIPES | ({"cuda": partial(cuda_recipe, capabilities=[(8, 0), (9, 0)])} if args.link else {})
    recipes = [makers[kind](extension.SOURCE_FOLDER) for kind in dict.fromkeys(("cpu", args.device.type))]
    with ThreadPoolExecutor() as pool:  # neither has enough files to fill a large machine
        list(pool.map(load_library, recipes))
    if args.device.type == "cuda":
        check_registered(recipes[-1])
    if not args.link and (reason := fallback(args.device)):
        sys.exit(f"Error: {reason}")
    print(f"Loaded {' and '.join(recipe.name for recipe in recipes)} into torch {torch.__version__}.")


if __name__ == "__main__":
    main()
