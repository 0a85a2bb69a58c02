"""Ratios and their means, from a table of seconds by workload and engine."""

import math
import statistics


def speedups(table, engine, over):
    """How many times faster `engine` is than the fastest of `over`, by workload."""
    return {name: min(row[e] for e in over) / row[engine] for name, row in table.items()}


def geomean(values):
    values = list(values)
    return statistics.geometric_mean(values) if all(values) else 0.0


def print_summary(table, engine, over, label):
    # Where every rival failed there is no ratio, and an infinite one would swamp the mean.
    raced = {name: row for name, row in table.items() if min(row[e] for e in over) < math.inf}
    if ratios := speedups(raced, engine, over):
        mean, worst = geomean(ratios.values()), min(ratios, key=ratios.get)
        note = "" if len(raced) == len(table) else f"; on {len(raced)} of {len(table)} workloads"
        print(f"{engine}: {mean:.2f}x {label}; worst {ratios[worst]:.2f}x ({worst}){note}")


def print_against_peers(table, engines):
    for engine in engines:
        if peers := [e for e in engines if e != engine and not e.startswith("axloom")]:
            print_summary(table, engine, peers, "the best peer")
        if engine.startswith("axloom") and "inductor" in engines:
            print_summary(table, engine, ["inductor"], "default Inductor")


def no_less_accurate(row, errors, engine):
    """The row of times, in which any engine with a greater error is infinitely slow."""
    return {e: seconds if errors[e] <= errors[engine] else math.inf for e, seconds in row.items()}


def print_by_precision(table, errors, engines):
    """Each of axloom's precisions beside its float32, beside the peers in that precision, and
    beside whichever peers are as accurate."""
    peers = [e for e in engines if not e.startswith("axloom")]
    for engine in (e for e in engines if e.startswith(("axloom-bfloat", "axloom-int"))):
        precision = engine.rpartition("-")[2]
        worst = max(errors, key=lambda name: errors[name][engine])
        print(f"\n{engine}: an error of at most {errors[worst][engine]:.4f} ({worst})")
        as_accurate = {name: no_less_accurate(table[name], errors[name], engine) for name in table}
        alike = [e for e in peers if e.endswith(precision)]
        for times, over, label in (
            (table, {"axloom-frozen"} & set(engines), "axloom's frozen float32"),
            (as_accurate, peers, "the best peer with no greater error"),
            (table, alike, f"the best {precision} peer, however inaccurate"),
            (as_accurate, alike, f"the best {precision} peer with no greater error"),
        ):
            if over:
                print_summary(times, engine, over, label)
        fastest = {name: min(alike, key=row.get) for name, row in table.items() if alike}
        if worse := [name for name, e in fastest.items() if errors[name][engine] > errors[name][e]]:
            print(f"{engine}: less accurate than the best {precision} peer on {', '.join(worse)}")


def print_against_each(table, engines):
    """axloom's speed over each other engine, by workload and as a geometric mean."""
    peers = [e for e in engines if e != "axloom"]
    if "axloom" not in engines or not peers:
        return
    print(f"\n{'axloom, times as fast':22}" + "".join(f"{'as ' + e:>20}" for e in peers))
    for name, row in table.items():
        ratios = (f"{row[e] / row['axloom']:.2f}" if row[e] < math.inf else "-" for e in peers)
        print(f"{name:22}" + "".join(f"{ratio:>20}" for ratio in ratios))
    print()
    for peer in peers:
        print_summary(table, "axloom", [peer], f"{peer} (geometric mean)")
