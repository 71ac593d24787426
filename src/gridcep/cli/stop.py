"""`gridcep stop`."""

import sys

from gridcep.cli.deploy_options import RunningState
from gridcep.runtime.cluster.control import stop

_PATIENCE_SECONDS = 120


def command(state: RunningState) -> None:
    """Stop a deployment, and wait until it has. Deploying again goes on from its checkpoint."""
    print("Stopped." if stop(state, _PATIENCE_SECONDS) else "It is not running.", file=sys.stderr)
