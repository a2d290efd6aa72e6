"""Draws tables of times."""

from pathlib import Path

from .photos import BATCH, FEW_WORKERS
from .table import OURS, Table


def draw_speedups(table: Table, hardware: str, path: Path) -> None:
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


def draw_rates(table: Table, hardware: str, path: Path) -> None:
    """Draws the images a second of each way to load the first row's recipe."""
    from matplotlib.figure import Figure

    rates = {name: 1000 * BATCH / time for name, time in next(iter(table.rows.values())).items()}
    names = sorted(rates, key=rates.__getitem__)
    figure = Figure(figsize=(8, 1.1 + 0.45 * len(names)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2b6cb0" if name == OURS else "0.65" for name in names]
    labels = [name if "workers" in name else f"{name}, {FEW_WORKERS} workers" for name in names]
    bars = axes.barh(labels, [rates[name] for name in names], height=0.65, color=colours)
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.margins(x=0.1)
    axes.set_title(f"Images a second from JPEG files, {hardware}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
