"""Draws a table of times as speed-ups."""

from pathlib import Path

from .table import OURS, Table


def draw(table: Table, hardware: str, path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(table.rows)
    over_plain = [cells[".to()"] / cells[OURS] for cells in table.rows.values()]
    over_best = [table.speedup(name) or 0 for name in names]
    figure = Figure(figsize=(8, 1.3 + 0.55 * len(names)), layout="constrained")
    axes = figure.subplots()
    series = (
        (-0.2, over_plain, "per-tensor .to()", "#2b6cb0"),
        (0.2, over_best, "the fastest other method", "#dd8b3a"),
    )
    for shift, ratios, label, colour in series:
        places = [index + shift for index in range(len(names))]
        bars = axes.barh(places, ratios, height=0.38, color=colour, label=f"over {label}")
        axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.axvline(1, color="0.4", linewidth=0.8)
    axes.set_title(f"Speed-up of start_copy(batch).get(), {hardware}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
