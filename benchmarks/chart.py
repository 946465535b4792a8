"""Draw the tables of the performance page: `python -m benchmarks.chart`, which needs matplotlib."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def attention_label(row):
    label = f"{row['Sequence']}, dim {row['Dim']}"
    return f"{label}, causal" if row["Causal"] == "Yes" else label


DOCS = Path(__file__).parents[1] / "docs"
PANELS = {
    "Named shapes": ("over cuBLAS", lambda row: row["M, N, K"]),
    "Attention": ("over cuDNN", attention_label),
    "Convolution": ("over cuDNN", lambda row: row["Layer"]),
    "Bandwidth": ("over a copy", lambda row: row["Case"].replace("`", "")),
}
TITLES = {"Named shapes": "Matmul"}
SERIES = {"cute": ("#0072b2", "o"), "Triton": ("#e69f00", "s"), "Eager torch": ("#888888", "^")}


def cases(page, section):
    """Return the rows of a section's first table, without its summaries."""
    table = re.search(rf"## {section}\n[^|]*((?:\|.*\n)+)", page)[1]
    names, _, *rows = ([cell.strip() for cell in x.split("|")[1:-1]] for x in table.splitlines())
    return [dict(zip(names, row, strict=True)) for row in rows if all(row)]


def main():
    page = (DOCS / "reference" / "performance.md").read_text(encoding="utf-8")
    matplotlib.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": ""})
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    panels = figure.subplots(2, 2, height_ratios=(2, 3)).flat
    marks = {}
    for axes, (section, (peer, label)) in zip(panels, PANELS.items(), strict=True):
        rows = cases(page, section)
        for name, (colour, marker) in reversed(SERIES.items()):
            if name in rows[0]:
                speeds = [float(row[name]) for row in rows]
                (marks[name],) = axes.plot(speeds, list(map(label, rows)), marker, color=colour)
        axes.axvline(1, color="black", linewidth=0.8, zorder=0)
        axes.set(
            title=f"{TITLES.get(section, section)}, speed {peer}",
            xlim=(0, 1.4),
            ylim=(len(rows), -1),
        )
        axes.grid(axis="y", color="#eeeeee")
    figure.legend([marks[x] for x in SERIES], SERIES, loc="outside lower center", ncols=len(SERIES))
    figure.savefig(DOCS / "images" / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
