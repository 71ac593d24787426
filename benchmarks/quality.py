"""The quality paper's experiment: quality-driven sources against ODA and ODE. docs/quality.md has the model.

python -m benchmarks.quality [--seeds N] [--json] [--plots FOLDER]
"""

import argparse
import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from benchmarks import quality_runs as runs
from benchmarks.measure import Row, run_process
from benchmarks.quality_worlds import REAL_DATA, World, paper_world, real_world, static_world

STRATEGIES = {"quality_driven": "Quality-driven", "oda": "ODA", "ode": "ODE"}
PAPERS_BEST_F_SCORE = 0.977

Figures = dict[str, Any]


def compare(world: World, seeds: int) -> Figures:
    return {
        "quality_driven": asdict(runs.quality_driven(world, seeds)),
        "oda": asdict(runs.baseline(world, seeds, runs.most_accurate(world))),
        "ode": asdict(runs.baseline(world, seeds, runs.least_energy(world))),
        "least_feasible_energy": runs.energy_of(world, runs.least_feasible(world)),
    }


def measure(seeds: int) -> Figures:
    paper, real = paper_world(), real_world()
    by_queries = {str(n): compare(replace(paper, spots=paper.spots[:n]), seeds) for n in range(1, 6)}
    usage = run_process([sys.executable, "-m", "benchmarks.quality_scale"])
    figures = {
        "seeds": seeds,
        "energy_unit": "J",
        **by_queries["5"],
        "by_queries": by_queries,
        "static": compare(static_world(), seeds),
        "real": compare(real, seeds)
        if real
        else {"skipped": f"the track and battery curve are not in {REAL_DATA}"},
        "scale": json.loads(usage.stdout) | {"peak_mb": usage.peak_mb},
    }
    return figures | {"targets": [asdict(row) | {"met": row.met} for row in targets(figures)]}


def targets(figures: Figures) -> list[Row]:
    ours, scale = figures["quality_driven"], figures["scale"]
    return [
        Row("F-score against the paper's best", ours["f_score"], PAPERS_BEST_F_SCORE, "", at_least=True),
        Row("F-score against ODE's", ours["f_score"], figures["ode"]["f_score"], "", at_least=True),
        Row("Energy against ODA's", ours["energy"] / figures["oda"]["energy"], 1.0, "x"),
        Row(
            "Energy against the least feasible", ours["energy"] / figures["least_feasible_energy"], 1.05, "x"
        ),
        Row("Mean change against a full solve", scale["one_change_s"] / scale["full_solve_s"], 0.1, "x"),
        Row("Slowest change against it", scale["slowest_change_s"] / scale["full_solve_s"], 0.1, "x"),
        Row("Controller's process", scale["peak_mb"], 300, "MB"),
    ]


def show(figures: Figures) -> None:
    headings = ("Scenario", "Strategy", "Energy J", "Of least", "FP", "FN", "F-score", "Off policy")
    table = Table(*headings, title=f"Means of {figures['seeds']} seeds", box=None)
    scenarios = {f"{n} quer{'y' if n == '1' else 'ies'}": each for n, each in figures["by_queries"].items()}
    for name, scenario in (scenarios | {"static": figures["static"], "real": figures["real"]}).items():
        for key, label in STRATEGIES.items() if "skipped" not in scenario else ():
            score = scenario[key]
            energy = f"{score['energy']:,.0f}", f"{score['energy'] / scenario['least_feasible_energy']:.3f}"
            errors = f"{score['fp']:.1f}", f"{score['fn']:.1f}", f"{score['f_score']:.4f}"
            table.add_row(
                name if key == "quality_driven" else "", label, *energy, *errors, f"{score['off_policy']:.1%}"
            )
    verdicts = Table("Target, with five queries", "Measured", "Limit", "", box=None)
    for row in targets(figures):
        limit = f"{'>=' if row.at_least else '<='} {row.limit:.4g} {row.unit}"
        verdicts.add_row(row.name, f"{row.value:.4g} {row.unit}", limit, "met" if row.met else "MISSED")
    console, scale = Console(width=110), figures["scale"]
    console.print(table, "", verdicts, "")
    console.print(
        f"{scale['sources']:,} sources and {scale['queries']} queries: "
        f"a full solve takes {scale['full_solve_s']:.2f} s, "
        f"a change {scale['one_change_s']:.3f} s on average and {scale['slowest_change_s']:.3f} s at most."
    )
    if "skipped" in figures["real"]:
        console.print(f"The real scenario is skipped: {figures['real']['skipped']}.")


def plot(figures: Figures, folder: Path) -> list[Path]:
    """Like the paper's figures 3 and 4."""
    from matplotlib.figure import Figure

    scenarios = figures["by_queries"]
    energy, errors = (
        Figure(figsize=(6.5, 4), layout="constrained"),
        Figure(figsize=(10, 4), layout="constrained"),
    )
    panels = zip(
        (energy.subplots(), *errors.subplots(1, 2)),
        ("Energy (J)", "Events detected", "False positives + false negatives"),
        (("energy",), ("detected",), ("fp", "fn")),
        strict=True,
    )
    for axes, title, keys in panels:
        for offset, (strategy, label) in enumerate(STRATEGIES.items(), -1):
            heights = [sum(scenario[strategy][key] for key in keys) for scenario in scenarios.values()]
            axes.bar([int(n) + 0.27 * offset for n in scenarios], heights, 0.27, label=label)
        axes.set(xlabel="Queries", ylabel=title)
    least = [scenario["least_feasible_energy"] for scenario in scenarios.values()]
    starts, ends = ([int(n) + side for n in scenarios] for side in (-0.45, 0.45))
    energy.axes[0].hlines(least, starts, ends, "black", "dashed", label="Least feasible")
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / "quality-energy.png", folder / "quality-errors.png"]
    for figure, path in zip((energy, errors), paths, strict=True):
        figure.legend(
            *figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
        )
        figure.savefig(path, dpi=130)
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--plots", type=Path, default=Path(__file__).with_name("output"), metavar="FOLDER")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    figures = measure(options.seeds)
    if options.json:
        print(json.dumps(figures, indent=2))
    else:
        show(figures)
    try:
        print("Plots:", *plot(figures, options.plots), file=sys.stderr)
    except ModuleNotFoundError:
        print("No plots: matplotlib is not installed.", file=sys.stderr)


if __name__ == "__main__":
    main()
