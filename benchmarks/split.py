"""Times the fused Split backward against Caffe's way: add the first two diffs, then axpy each of the rest.

    python benchmarks/split.py [--device cuda]

The CPU runs on one thread. Both sides are called from Python, so at the smallest size the calls dominate. On CUDA
the kernel's bandwidth is set beside that of a device copy which moves as many bytes.
"""

import argparse
import sys
from collections.abc import Callable

import torch
from timing import race

from torchdag.kernels import load_extension

SIZES = (4_096, 262_144, 16_777_216)
TOP_COUNTS = (2, 4, 8)


def contestants(size: int, top_count: int, device: torch.device) -> dict[str, Callable[[], object]]:
    tops = [torch.randn(size, device=device) for _ in range(top_count)]
    bottom = torch.empty(size, device=device)
    split_backward = torch.ops.torchdag.split_backward.default

    def fused() -> None:
        split_backward(tops, bottom)

    def add_then_axpy() -> None:
        torch.add(tops[0], tops[1], out=bottom)
        for top in tops[2:]:
            bottom.add_(top)

    add_then_axpy()
    expected = bottom.clone()
    bottom.fill_(torch.nan)
    fused()
    torch.testing.assert_close(bottom, expected)

    calls = {"axpy": add_then_axpy, "torchdag": fused}
    if device.type == "cuda":
        source, target = torch.randn(2, size * (top_count + 1) // 2, device=device)
        calls["copy"] = lambda: target.copy_(source)
    return calls


def measure(size: int, top_count: int, device: torch.device) -> str:
    seconds = race(contestants(size, top_count, device), device)
    gigabytes = (top_count + 1) * size * torch.float32.itemsize / 1e9
    row = f"{size:>10,} {top_count:>5} {seconds['axpy'] * 1e6:>13.1f} {seconds['torchdag'] * 1e6:>10.1f}"
    row += f" {seconds['axpy'] / seconds['torchdag']:>8.2f}x {gigabytes / seconds['torchdag']:>11.1f}"
    if "copy" in seconds:
        row += f" {gigabytes / seconds['copy']:>10.1f}"
    return row


def print_all(device: torch.device) -> None:
    on_gpu, threads = device.type == "cuda", torch.get_num_threads()

    load_extension(device)
    if not torch._C._dispatch_has_kernel_for_dispatch_key("torchdag::split_backward", "CUDA" if on_gpu else "CPU"):
        sys.exit("The native kernel is not loaded, so there is nothing to time.")
    torch.set_num_threads(1)

    hardware = torch.cuda.get_device_name(device) if on_gpu else f"{torch.backends.cpu.get_cpu_capability()}, 1 thread"
    print(f"\ntorch {torch.__version__}, {hardware}, float32")
    print("    floats  tops  add+axpy, us  fused, us  speed-up  fused GB/s" + ("  copy GB/s" if on_gpu else ""))
    for size in SIZES:
        for top_count in TOP_COUNTS:
            print(measure(size, top_count, device), flush=True)
    torch.set_num_threads(threads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    print_all(parser.parse_args().device)


if __name__ == "__main__":
    main()
