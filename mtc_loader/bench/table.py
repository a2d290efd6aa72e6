"""Results, and how they print."""

from dataclasses import dataclass, field

OURS = "mtc_loader"
VIEWS = "mtc_loader, views"
RESIDENT = "already on the GPU"


@dataclass
class Table:
    title: str
    unit: str
    rows: dict[str, dict[str, float]] = field(default_factory=dict)
    #: Columns that show a limit, and are no rivals.
    limits: tuple[str, ...] = ()

    def speedup(self, row: str) -> float | None:
        """Our ratio to the fastest rival, for a table of times."""
        cells = self.rows[row]
        rivals = [value for name, value in cells.items() if name not in (OURS, *self.limits)]
        return min(rivals) / cells[OURS] if rivals and OURS in cells else None

    def __str__(self) -> str:
        columns = list(dict.fromkeys(name for cells in self.rows.values() for name in cells))
        lines = [["", *columns]]
        lines += [[row, *(self._cell(row, name) for name in columns)] for row in self.rows]
        if any(self.speedup(row) for row in self.rows):
            lines[0].append("vs. fastest")
            for line, row in zip(lines[1:], self.rows, strict=True):
                line.append(f"{ratio:.2f}x" if (ratio := self.speedup(row)) else "")
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        body = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]
        return "\n".join([f"{self.title} ({self.unit})", "", *body, ""])

    def _cell(self, row: str, column: str) -> str:
        cells = self.rows[row]
        if column not in cells:
            return ""
        value = cells[column]
        text = f"{value:.0f}" if value >= 100 else f"{value:.3g}"
        if column == OURS or OURS not in cells:
            return text
        ratio = value / cells[OURS]
        return f"{text} ({ratio:.0f}x)" if ratio >= 20 else f"{text} ({ratio:.2f}x)"
