"""The training table as a chart. It needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt


def save_chart(times: dict[str, dict[str, float]], path: Path) -> None:
    def speed(row: dict[str, float], *names: str) -> float:
        return row["eager"] / min(row[name] for name in names if name in row)

    variants = ("eager", "channels_last", "torch.compile", "nn.LSTM, nn.GRU", "graphed torch")
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 5), layout="constrained")
    for shift, label, names, colour in (
        (-0.2, "torchdag", ("torchdag",), "#1f6fb4"),
        (0.2, "the fastest variant of torch", variants, "#b0b0b0"),
    ):
        places, speeds = [index + shift for index in range(len(times))], [speed(it, *names) for it in times.values()]
        axes.bar_label(axes.barh(places, speeds, 0.4, label=label, color=colour), fmt="%.1f", padding=2, fontsize=8)
    axes.set_yticks(range(len(times)), list(times))
    axes.invert_yaxis()
    axes.set_xlabel("Training speed, as a multiple of eager torch's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right", bbox_to_anchor=(1, 0.75))
    figure.savefig(path, metadata={"Date": None})
