"""Check the random nets of a range of seeds, and count their features: python -m tests.properties.survey 10000"""

import argparse
import gc
import multiprocessing
import os
import random
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch

from .growing import Recipe
from .trials import registered, try_net

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float64, torch.float32, torch.float16]
FEATURES = [
    *("float64", "float32", "bfloat16", "float16", "computed labels", "Dropout", "Caffe's LSTM", "empty blob"),
    *("inner feed", "user's layer, ordinary", "user's layer, replayable", "loop", "mask", "NaN padding"),
    "singular at 0, under a mask with NaN padding",
]


def case(seed):
    """The arguments of `try_net`."""
    rng = random.Random(f"survey {seed}")
    genes = [rng.randrange(2**16) for _ in range(rng.randint(1, 12))]
    ends_in_loop = rng.random() < 0.2
    recipe = Recipe(seed, genes[:3] if ends_in_loop else genes, ends_in_loop)
    return recipe, DTYPES[seed % len(DTYPES)], 0 if rng.random() < 0.06 else None


def failure(*arguments):
    try:
        try_net(*arguments)
    except Exception:
        return traceback.format_exc(limit=-1, chain=False)
    return None


def smallest(recipe, *rest):
    """The recipe without each gene that it fails without."""
    for index in reversed(range(len(recipe.genes))):
        smaller = recipe._replace(genes=recipe.genes[:index] + recipe.genes[index + 1 :])
        if failure(smaller, *rest):
            recipe = smaller
    return recipe, *rest


def outcome(seed):
    """The net's features, and a report if it failed."""
    with registered():
        try:
            return try_net(*case(seed)), None
        except Exception:
            report, small = traceback.format_exc(limit=-1, chain=False), smallest(*case(seed))
            return {"FAILED"}, f"Seed {seed} fails, and so does try_net{small}:\n{failure(*small) or report}"


def collect_less():
    """Planning makes many small objects. Left alone, the collector would walk all of torch for them."""
    gc.freeze()
    gc.set_threshold(50_000)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many nets")
    parser.add_argument("--first", type=int, default=0, help="the first net's seed")
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="by default, one for each core")
    options = parser.parse_args()

    # With a process on each core, idle OpenMP threads must sleep rather than spin.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    seeds, counts, start = range(options.first, options.first + options.count), Counter(), time.monotonic()
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"), collect_less) as pool:
        for done, (features, report) in enumerate(pool.map(outcome, seeds), 1):
            counts.update(features)
            if report:
                print(report, flush=True)
            if done % 500 == 0:
                print(f"{done} nets, {counts['FAILED']} failed", file=sys.stderr)
    failed = counts.pop("FAILED", 0)
    for feature in dict.fromkeys([*FEATURES, *sorted(counts)]):
        print(f"{counts[feature]:7}  {feature}")
    print(f"{len(seeds)} nets from seed {seeds.start} in {time.monotonic() - start:.0f} s: {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
