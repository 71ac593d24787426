"""Repeats the QoS paper's figures 10 to 12 with the greedy, exact and auto methods, and places 1,000
operators on the 907-bus feeder.

Times and time limits are CPU seconds, so that a busy machine does not change the costs.
"""

import argparse
import json
import resource
import sys
import time
from pathlib import Path
from statistics import mean

from rich.console import Console
from rich.table import Table

from benchmarks.placement_problems import Json, as_problem, generate, on_grid
from gridcep.placement.options import Budget, Method
from gridcep.placement.problem import Problem
from gridcep.placement.solve import solve

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
PAPER = {"greedy_optimal": 0.55, "greedy_speedup": 10}
AUTO_SECONDS, FEEDER_SECONDS, PATIENT_SECONDS = 5, 30, 600
OPERATOR_COUNTS = (15, 30, 50, 70, 90, 110)


def run(problem: Problem, method: Method, seconds: float) -> Json:
    started = time.process_time()
    solution = solve(problem, method, Budget.of(seconds, time.process_time))
    elapsed = time.process_time() - started
    return {
        "status": solution.status.value,
        "cost": solution.cost,
        "bound": solution.bound,
        "seconds": elapsed,
    }


def small() -> Json:
    """Figures 10 and 11: 20 problems of 15 nodes and 7 to 10 operators."""
    runs = []
    for seed in range(20):
        problem = as_problem(generate(seed, 15, 7 + seed % 4, dense=seed >= 10, fill=(0.15, 0.3)[seed % 2]))
        runs.append({method.value: run(problem, method, PATIENT_SECONDS) for method in Method})
    solved = [one for one in runs if one["exact"]["status"] == "optimal"]
    summary = {
        method.value: {
            "optimal": mean(_excess(one[method], one["exact"]["cost"]) == 0 for one in solved),
            "failed": sum(one[method]["cost"] is None for one in solved),
            "seconds": mean(one[method]["seconds"] for one in runs),
        }
        for method in Method
    }
    speedup = summary["exact"]["seconds"] / summary["greedy"]["seconds"]
    return {"runs": runs, "greedy_speedup": speedup, **summary}


def large() -> list[Json]:
    """Figure 12: 50 nodes and 15 to 110 operators."""
    rows = []
    for operators in OPERATOR_COUNTS:
        problem = as_problem(generate(operators, 50, operators, fill=0.15))
        greedy, auto = run(problem, Method.GREEDY, PATIENT_SECONDS), run(problem, Method.AUTO, AUTO_SECONDS)
        rows.append({"operators": operators, "greedy": greedy, "auto": auto})
    return rows


def known(data: Path) -> list[Json]:
    """The 50-node problems whose optimum was proven beforehand."""
    rows = []
    for path in sorted((data / "placement").glob("*.json")):
        description = json.loads(path.read_text())
        if len(description["nodes"]) == 50 and description["optimal_cost"] is not None:
            auto = run(as_problem(description), Method.AUTO, AUTO_SECONDS)
            rows.append(
                {"name": path.stem, "auto": auto, "excess": _excess(auto, description["optimal_cost"])}
            )
    return rows


def feeder(data: Path) -> Json | None:
    path = data / "topologies" / "ieee_european_lv.json"
    if not path.exists():
        return None
    problem = as_problem(on_grid(0, json.loads(path.read_text()), 1000))
    auto, greedy = run(problem, Method.AUTO, FEEDER_SECONDS), run(problem, Method.GREEDY, PATIENT_SECONDS)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return {"auto": auto, "greedy": greedy, "gap": _gap(auto), "peak_mb": peak}


def _excess(result: Json, optimum: float) -> float | None:
    return None if result["cost"] is None else round(result["cost"] / optimum - 1, 7) + 0.0


def _gap(result: Json) -> float | None:
    return None if result["cost"] is None else 1 - result["bound"] / result["cost"]


def _shown(value: float | None, form: str = ".1f") -> str:
    return "none" if value is None else format(value, form)


def show(results: Json) -> None:
    console, few = Console(), results["small"]
    table = Table("Method", "Optimal", "Failed", "Mean seconds", title="15 nodes, 7 to 10 operators")
    for method in Method:
        row = few[method]
        table.add_row(method, f"{row['optimal']:.0%}", str(row["failed"]), f"{row['seconds']:.3f}")
    console.print(table)
    console.print(
        f"The greedy is optimal in {few['greedy']['optimal']:.0%} (paper: {PAPER['greedy_optimal']:.0%}) and "
        f"{few['greedy_speedup']:.1f}x as fast as the exact method (paper: {PAPER['greedy_speedup']}x).\n"
    )
    table = Table(
        "Operators", "Greedy cost", "Seconds", "Auto cost", "Seconds", "Gap to bound", title="50 nodes"
    )
    for row in results["large"]:
        cells = [_shown(row[m][key], ".2f") for m in ("greedy", "auto") for key in ("cost", "seconds")]
        table.add_row(str(row["operators"]), *cells, _shown(_gap(row["auto"]), ".1%"))
    console.print(table)
    if excesses := [float("inf") if row["excess"] is None else row["excess"] for row in results["known"]]:
        console.print(
            f"On {len(excesses)} problems of 50 nodes with a known optimum, auto in {AUTO_SECONDS} s is "
            f"{mean(excesses):.2%} above it on average and {max(excesses):.2%} at worst."
        )
    if big := results["feeder"]:
        console.print(
            f"1,000 operators on 907 buses: auto {_shown(big['auto']['cost'])} in "
            f"{big['auto']['seconds']:.1f} s, with a gap of {_shown(big['gap'], '.1%')} to its bound; "
            f"greedy {_shown(big['greedy']['cost'])} in {big['greedy']['seconds']:.1f} s; "
            f"{big['peak_mb']:.0f} MB at most."
        )


def plot(results: Json, folder: Path) -> None:
    from matplotlib.figure import Figure

    runs, rows = results["small"]["runs"], results["large"]
    numbers, counts = range(1, len(runs) + 1), [row["operators"] for row in rows]
    figures = (
        ("figure10", "Time on 15 nodes", numbers, "Problem", runs, "seconds"),
        ("figure11", "Cost on 15 nodes", numbers, "Problem", runs, "cost"),
        ("figure12", "Time on 50 nodes", counts, "Operators", rows, "seconds"),
        ("figure12_cost", "Cost on 50 nodes", counts, "Operators", rows, "cost"),
    )
    folder.mkdir(parents=True, exist_ok=True)
    for name, title, xs, label, records, key in figures:
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.add_subplot(title=title, xlabel=label, ylabel=key, xticks=list(xs))
        for method, style in zip(Method, ("o-", "x--", "s:"), strict=True):
            if method in records[0]:
                axes.plot(
                    xs, [record[method][key] for record in records], style, label=method, fillstyle="none"
                )
        axes.set_yscale("log" if key == "seconds" else "linear")
        axes.legend()
        figure.savefig(folder / f"placement_{name}.png", dpi=120)
    print(f"The plots are in {folder}.", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument(
        "--plots", type=Path, default=Path("build/benchmarks"), help="the folder for the plots"
    )
    parser.add_argument("--data", type=Path, default=DATA, help="a folder with placement/ and topologies/")
    options = parser.parse_args()
    if not options.data.is_dir():
        print(
            f"There is no {options.data}, so the known optima and the feeder are left out.", file=sys.stderr
        )
    results = {
        "paper": PAPER,
        "small": small(),
        "large": large(),
        "known": known(options.data),
        "feeder": feeder(options.data),
    }
    if options.json:
        print(json.dumps(results, indent=2))
    else:
        show(results)
    plot(results, options.plots)


if __name__ == "__main__":
    main()
