"""Prints results as Markdown tables."""

from collections.abc import Iterable, Sequence

Times = dict[str, dict[str, float]]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row), "|", flush=True)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 if seconds >= 1e-4 else 4}f}"


def print_times(title: str, times: Times) -> None:
    names = list(dict.fromkeys(name for row in times.values() for name in row))
    rows = [[job, *(f"{row[name] * 1e6:,.0f}" if name in row else "" for name in names)] for job, row in times.items()]
    print_table([f"{title}, microseconds", *names], rows)


def print_speedups(title: str, times: Times) -> None:
    rivals = list(dict.fromkeys(name for row in times.values() for name in row if name != "torchdag"))
    rows = [
        [
            name,
            _milliseconds(row["torchdag"]),
            *(row[rival] / row["torchdag"] if rival in row else "" for rival in rivals),
        ]
        for name, row in times.items()
    ]
    print_table([title, "ms", *rivals], rows)
