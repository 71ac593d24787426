"""The flags that only `deploy`, `status` and `stop` have."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from gridcep.model.topology import Topology

Ray = Annotated[
    str,
    typer.Option(
        "--ray", metavar="ADDRESS", help="The cluster's HOST:PORT, auto, or local for a private one on trial."
    ),
]
TopologyFile = Annotated[
    Path | None,
    typer.Option("--topology", metavar="FILE", help="The network. Default: workers for each stratum."),
]
Workers = Annotated[
    int | None,
    typer.Option(
        "--workers", min=1, max=256, help="Without --topology. Default: the cluster's CPUs, plus 1."
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME[@NODE]=PATH_OR_URL",
        help="A file or glob, as for run, or a URL, as for serve: on the nodes of the stream's producers, "
        "or on NODE alone. May repeat.",
    ),
]
Outputs = Annotated[
    list[str] | None,
    typer.Option("--output", "-o", metavar="STREAM=PATH_OR_URL", help="As for run, or live as for serve."),
]
State = Annotated[
    Path | None,
    typer.Option("--state", metavar="DIR", help="Checkpoints, from which the same command goes on."),
]
Nodes = Annotated[
    list[str] | None,
    typer.Option(
        "--node",
        metavar="NAME",
        help='A node of --placement that runs on Ray. May repeat. The others run "serve --node".',
    ),
]
RunningState = Annotated[Path, typer.Option("--state", metavar="DIR", help="The deployment's --state.")]


@dataclass(frozen=True)
class Cluster:
    address: str
    topology: Topology | None
    workers: int | None
