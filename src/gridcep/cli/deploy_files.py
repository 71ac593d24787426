"""`gridcep deploy` over files."""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from gridcep.cli.deploy_options import Cluster
from gridcep.cli.file_options import FileFlags
from gridcep.cli.job_options import named_values, spare_inputs
from gridcep.cli.program_options import read_program
from gridcep.cli.results import Destinations, Results
from gridcep.cli.summary import note, report_counts
from gridcep.compat.pins import state_pins
from gridcep.connectors.files.input import FileInput
from gridcep.model.errors import DataError, ProgramError, RequirementError
from gridcep.model.topology import Topology
from gridcep.placement.pins import match_pins
from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.control import Control
from gridcep.runtime.cluster.coordinator import Coordinator
from gridcep.runtime.cluster.files.division import describe_division
from gridcep.runtime.cluster.files.ledger import Ledger
from gridcep.runtime.cluster.files.readers import Files
from gridcep.runtime.cluster.files.remote_input import RemoteInput
from gridcep.runtime.cluster.files.run import Arrangements, FileRun
from gridcep.runtime.cluster.isolation import isolate_this_process
from gridcep.runtime.cluster.opening import LOCAL, Site, open_site
from gridcep.runtime.cluster.origins import origins_in, stream_and_node
from gridcep.runtime.cluster.placers import StrataPlacer, TopologyPlacer
from gridcep.runtime.cluster.reports import describe_hot_key, describe_layout
from gridcep.runtime.cluster.strata import measure_loads
from gridcep.runtime.job import Job, Rounds, Tally
from gridcep.sql.compile import parse

_PROGRESS_SECONDS = 10.0


@dataclass(frozen=True)
class FileOrders:
    app: Path
    inputs: Sequence[str] | None
    tables: Sequence[str] | None
    flags: FileFlags
    timezone: str
    destinations: Destinations
    until: int | None
    strict: bool
    state: Path | None
    checkpoint_seconds: float
    topology_file: Path | None = None


def deploy_files(cluster: Cluster, orders: FileOrders) -> None:
    if cluster.address == LOCAL:
        isolate_this_process()
    script = parse(read_program(orders.app), str(orders.app))
    streams = [need.name for need in script.inputs() if not need.is_table]
    tables = named_values("--table", orders.tables)
    paths = _paths_by_stream(orders.inputs, streams, cluster.topology)
    paths |= {name: [(path, None) for path in given] for name, given in tables.items()}
    options = orders.flags.read_options(list(paths), orders.timezone)
    job = Job(script, {}, {"timezone": orders.timezone, "tables": list(tables)}, orders.strict)
    with ExitStack() as stack:
        files = [
            Files(
                name, _as_files([p for p, _ in given], cluster, stack), options[name], [n for _, n in given]
            )
            for name, given in paths.items()
        ]
        _try_here(job, files, orders, cluster)
        ledger = None if orders.state is None else stack.enter_context(closing(Ledger(orders.state)))
        whole = ledger is None or not ledger.has_checkpoint
        site = stack.enter_context(open_site(cluster.address, cluster.topology, cluster.workers, whole=whole))
        _Deployment(job, files, site, orders, ledger).run()


def _paths_by_stream(
    inputs: Sequence[str] | None, streams: Sequence[str], topology: Topology | None
) -> dict[str, list[tuple[str, str | None]]]:
    """Each path with the node that it names, in the order of the command line."""
    origins = None if topology is None else partial(origins_in, topology)
    spellings: dict[str, str] = {}
    found: dict[str, list[tuple[str, str | None]]] = {}
    for value in inputs or ():
        for name, paths in named_values(
            "--input", [value], streams[0] if len(streams) == 1 else None
        ).items():
            stream, node = stream_and_node(name, streams, origins)
            found.setdefault(spellings.setdefault(stream.casefold(), stream), []).append((paths[0], node))
    return found


class _Deployment:
    def __init__(
        self, job: Job, files: list[Files], site: Site, orders: FileOrders, ledger: Ledger | None
    ) -> None:
        self._job, self._site, self._orders, self._ledger = job, site, orders, ledger
        self._coordinator = Coordinator(site.pool, timed=False)
        self._control = None if orders.state is None else Control(orders.state)
        self._started = monotonic()
        self._progress_at = self._started + _PROGRESS_SECONDS
        self._announced = False
        tables = {need.name.casefold() for need in job.script.inputs() if need.is_table}
        tables.update(name.casefold() for name in job.settings["tables"])
        job.inputs = self._inputs = {
            each.name: RemoteInput(
                each, site.pool, site.placer, ledger, is_table=each.name.casefold() in tables
            )
            for each in files
        }
        for name, opened in self._inputs.items():
            for line in describe_division(name, opened.division):
                note(line)

    def run(self) -> None:
        if self._ledger is not None and (saved := self._ledger.peek()) is not None:
            self._job.pin(state_pins(saved, self._job.pin))
        run, status = self._job.run(self._drive)
        if self._ledger is not None:
            self._ledger.clear()
        if self._control is not None:
            self._control.publish(lambda: self._summary(run, status), now=True)
        for hot in status["hot_keys"]:
            note(describe_hot_key(hot))
        destinations = self._orders.destinations
        matched = self._coordinator.received()[run.plan.selected(destinations.select).name]
        seconds, kept = monotonic() - self._started, destinations.rejects is not None
        report_counts(self._job, matched, seconds, shed=status["shed"], kept_rejects=kept)
        if status["suspended"]:
            raise RequirementError(
                f"Suspended, and so without all results: {', '.join(status['suspended'])}."
            )

    def _drive(self, plan: Plan, sample: Rounds) -> tuple[FileRun, dict[str, Any]]:
        job, orders, placer = self._job, self._orders, self._site.placer
        with Results(plan, orders.destinations) as results:
            wanted = list(dict.fromkeys([*results.wanted, results.selected.name]))
            if isinstance(placer, StrataPlacer):
                placer.loads = measure_loads(plan, sample)
            elif isinstance(placer, TopologyPlacer):
                placer.wanted = results.wanted
            job.tally, job.on_reject = Tally(), results.reject
            arranged = Arrangements(results.deliver, job.reject, wanted, orders.until, orders.strict)
            arranged = replace(arranged, checkpoint_seconds=orders.checkpoint_seconds, ledger=self._ledger)
            run = FileRun(
                plan, self._inputs, self._coordinator, placer, replace(arranged, on_progress=self._tend)
            )
            status = run.run()
        job.tally.accepted = run.rows
        return run, status

    def _tend(self, run: FileRun) -> None:
        if not self._announced:
            self._announced = True
            note(describe_layout(self._coordinator.layout))
        if (now := monotonic()) >= self._progress_at:
            self._progress_at = now + _PROGRESS_SECONDS
            rate = run.rows / (now - self._started)
            note(f"{run.sources.fraction_read:4.0%}  {run.rows:,} events, {rate:,.0f}/s")
        if self._control is not None:
            self._control.publish(lambda: self._summary(run, self._coordinator.status()))
            if self._control.is_stop_wanted():
                raise DataError("Stopped before the end. The same command goes on from the last checkpoint.")

    def _summary(self, run: FileRun, status: dict[str, Any]) -> dict[str, Any]:
        workers, rows = self._site.pool.workers, run.sources.rows(run.sources.readings)
        alive = {node for nodes in workers.values() for node in nodes}
        return {
            **status,
            "sources": {name: {"events": rows[name]} for name in run.sources.saved},
            "streams": {name: {"events": count} for name, count in self._coordinator.received().items()},
            "workers": dict(workers),
            "lost_nodes": [node for node in self._site.placer.nodes if node not in alive],
            "recoveries": run.recoveries,
            "checkpoints": run.checkpoints,
        }


def _try_here(job: Job, files: list[Files], orders: FileOrders, cluster: Cluster) -> None:
    """Checks what can be checked on this machine, so that a mistake need not wait for a cluster."""
    destinations, opened = orders.destinations, {}
    with ExitStack() as stack:
        for each in files:
            # On a real cluster the file may be on its producer's node alone.
            with suppress(*([] if cluster.address == LOCAL else [DataError])):
                opened[each.name] = stack.enter_context(
                    closing(FileInput(each.name, each.paths, each.options))
                )
        here = replace(job, inputs=opened)
        spare_inputs(
            orders.app, here, destinations.outputs, destinations.rejects, also_read=[orders.topology_file]
        )
        if cluster.address == LOCAL:
            plan = here.plan()
            plan.selected(destinations.select)
            if cluster.topology is not None:
                match_pins(plan, cluster.topology)


def _as_files(paths: Sequence[str], cluster: Cluster, stack: ExitStack) -> list[str]:
    """A worker cannot read this process's pipes, so on this machine they are copied to files first."""
    files = []
    for path in paths:
        if path != "-" and not Path(path).is_fifo():
            files.append(path)
            continue
        if cluster.address != LOCAL:
            raise ProgramError(
                f"{path} is a pipe. Files are read on their producer's node: give a path there."
            )
        copy = Path(
            stack.enter_context(tempfile.TemporaryDirectory()), "stdin" if path == "-" else Path(path).name
        )
        with copy.open("wb") as target, sys.stdin.buffer if path == "-" else Path(path).open("rb") as pipe:
            shutil.copyfileobj(pipe, target)
        files.append(str(copy))
    return files
