"""`make gpu-check`: builds, tests and benchmarks on a GPU, and writes one report. See docs/gpu-check.md.

    python benchmarks/gpu_check.py [--device cpu] [--minutes 9.5] [PART ...]

It imports neither torch nor torchdag, so that no fault of theirs can cost the report.
"""

import argparse
import hashlib
import json
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

from gpu_parts import MOST_LINES, PARTS, ROOT, Part, Result, Run

FOLDER = ROOT / "build" / "gpu-check"
TORCH = "import platform, torch; print(torch.__version__, 'on Python', platform.python_version())"
GPU = "import torch; print(torch.cuda.get_device_name(), '(sm_%d%d)' % torch.cuda.get_device_capability())"


def answer(*command: str) -> str:
    try:
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout.strip()


def code_digest(root: Path) -> str:
    """Of all that a result depends on. A commit would miss edits, and a copied tree has none."""
    paths = [path for name in ("torchdag", "csrc", "tests", "benchmarks") for path in (root / name).rglob("*")]
    digest = hashlib.sha256()
    for path in sorted([*paths, root / "pyproject.toml"]):
        if path.is_file() and "__pycache__" not in path.relative_to(root).parts:
            digest.update(str(path.relative_to(root)).encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:12]


def describe(device: str) -> dict[str, str]:
    """What must be the same for two results to stand in one report."""
    torch, _, gpu = answer(sys.executable, "-c", f"{TORCH}\n{GPU}" if device == "cuda" else TORCH).partition("\n")
    facts = {"Device": "the CPU"}
    if device == "cuda":
        drivers = answer("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        facts = {"Device": gpu or "torch sees no GPU", "Driver": drivers.partition("\n")[0] or "unknown"}
    return facts | {"torch": torch or f"{sys.executable} cannot import it", "Digest of the code": code_digest(ROOT)}


def stored_results(folder: Path, facts: dict[str, str]) -> dict[str, Result]:
    records = {path.stem: json.loads(path.read_text("utf-8")) for path in folder.glob("*.json")}
    return {name: Result(**record["result"]) for name, record in records.items() if record["facts"] == facts}


def report(facts: dict[str, str], names: list[str], results: dict[str, Result]) -> str:
    lines = ["# torchdag's GPU check", "", *(f"- {name}: {value}" for name, value in facts.items())]
    lines += ["", "| Part | Result | Seconds | Details |", "| --- | --- | --- | --- |"]
    for name in names:
        if result := results.get(name):
            status = result.status if result.status in ("passed", "skipped") else f"**{result.status}**"
            lines.append(f"| {name} | {status} | {result.seconds:.0f} | {result.summary} |")
        else:
            lines.append(f"| {name} | not run | | |")
    for name in names:
        if (result := results.get(name)) and (result.lines or result.left_out or result.tables):
            lines += ["", f"## {name}"]
            if result.lines:
                shown = [line[:300] for line in result.lines[:MOST_LINES]]
                lines += ["", "```", *shown, "```", "", f"The rest is in `{name}.log`."]
            if result.left_out:
                lines += ["", f"Left out: {'; '.join(result.left_out)}."]
            if result.tables:
                lines += ["", result.tables.strip()]
    return "\n".join(lines) + "\n"


def check(parts: dict[str, Part], chosen: list[str], device: str, seconds: float, folder: Path) -> bool:
    """Runs the chosen parts within the seconds, and says whether none of them failed."""
    deadline, facts = time.monotonic() + seconds, describe(device)
    commit = {"Commit": answer("git", "describe", "--always", "--dirty", "--exclude=*") or "unknown"}
    waiting = [name for name in parts if name in chosen]

    def write_report() -> dict[str, Result]:
        results = stored_results(folder, facts)
        (folder / "report.md").write_text(report(facts | commit, list(parts), results), "utf-8")
        return results

    folder.mkdir(parents=True, exist_ok=True)
    for name in waiting:  # so that an interrupted run leaves no earlier pass standing
        (folder / f"{name}.json").unlink(missing_ok=True)
    results = write_report()
    for index, name in enumerate(waiting):
        # What a part does not use goes to those after it.
        limit = (deadline - time.monotonic()) * parts[name].share / sum(parts[it].share for it in waiting[index:])
        print(f"{name}, for at most {limit:.0f} s:", end=" ", flush=True)
        result = parts[name].run(Run(device, limit, folder / f"{name}.log"))
        print(result.status, flush=True)
        (folder / f"{name}.json").write_text(json.dumps({"facts": facts, "result": asdict(result)}), "utf-8")
        results = write_report()
    return all(results[name].status in ("passed", "skipped") for name in waiting)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all the chosen parts together")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; the parts are {', '.join(PARTS)}")
    if not args.minutes > 0:
        parser.error("--minutes must be above 0")
    for number in signal.SIGTERM, signal.SIGHUP:  # like Ctrl-C, so that the running part is ended too
        signal.signal(number, signal.default_int_handler)

    passed = check(PARTS, args.parts or list(PARTS), args.device, 60 * args.minutes, FOLDER)
    path = FOLDER / "report.md"
    print(f"\n{path.read_text('utf-8')}\nThis report is {path}, with the logs beside it.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
