"""A bar for each workload: how many times as fast as its best peer axloom is."""

import matplotlib.pyplot as plt
from standings import speedups


def draw(table, engines, title, path):
    ours = [e for e in engines if e.startswith("axloom")]
    peers = [e for e in engines if e not in ours]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "axloom", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 1 + 0.22 * len(table) * len(ours)), layout="tight")
    height = 0.8 / len(ours)
    for number, engine in enumerate(ours):
        ratios = list(speedups(table, engine, peers).values())
        places = [row + (number + 0.5) * height - 0.4 for row in range(len(table))]
        axes.bar_label(axes.barh(places, ratios, height, label=engine), fmt="%.2f", padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(table)), list(table))
    axes.set_title(title, loc="left")
    axes.set_xlabel(f"times as fast as the best of {', '.join(peers)}")
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    if len(ours) > 1:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(ours), frameon=False)
    figure.savefig(path, metadata={"Date": None})
