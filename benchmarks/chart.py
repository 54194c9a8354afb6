"""The ratios as a bar chart."""

import matplotlib.pyplot as plt


def draw(races, path):
    races = [race for race in races if race.target and "PgBouncer" not in race.work]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chatkeep", "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 0.22 * len(races) + 1), layout="constrained")
    places = range(len(races))
    colours = ["#2a7ab0" if race.ratio >= race.target else "#d98324" for race in races]
    axes.barh(places, [race.ratio - 1 for race in races], left=1, color=colours)
    axes.scatter([race.target for race in races], places, marker="|", color="black", zorder=3)
    for place, race in zip(places, races, strict=True):
        axes.text(max(race.ratio, race.target) * 1.04, place, f"{race.ratio:.1f}x", va="center")
    axes.set_yticks(places, [f"{race.work} vs {race.peer}".replace("`", "") for race in races])
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 4, 8, 16, 32, 64], ["1x", "2x", "4x", "8x", "16x", "32x", "64x"])
    axes.minorticks_off()
    axes.set(
        ylim=(len(races), -1), xlabel="the peer's median time over chatkeep's (| is the target)"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
