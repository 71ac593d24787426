"""The placement and tables that a node runs with, and those that it is to go on with, in its state folder."""

import zlib
from contextlib import suppress
from dataclasses import replace

import msgspec

from gridcep.compat.formats import placement_terms
from gridcep.model.errors import ProgramError, suggestion
from gridcep.node.limits import limits_by_stage
from gridcep.placement.deployment import Deployment
from gridcep.placement.fitting import fitted
from gridcep.plan.graph import Plan
from gridcep.runtime.device.agreement import Offer
from gridcep.runtime.device.region import Region, digest, nodes_of
from gridcep.runtime.device.settings import RegionSettings
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.mishaps import listed
from gridcep.state.disk import make_folder, replace_durably

_STAGED = "staged"
# For the operator to give to `place --previous`.
_RUNNING = "running.json"


class Version(msgspec.Struct, frozen=True):
    """Kept in the checkpoint. Files are known by their checksums."""

    # The leader comes first.
    nodes: list[str]
    placement: int
    # The operator's file from which that was made.
    given: int
    controllers: list[str]
    # What the frames bear in the first generation, in the one before this, and in this.
    epochs: tuple[int, int, int]
    # It rises with each change that all nodes make together.
    generation: int = 0
    agreed: Offer | None = None
    # Those that this node loads from files: the digest of each, and the file with its rows.
    tables: dict[str, tuple[int, int]] = {}

    def next(self, offer: Offer) -> "Version":
        first, _, last = self.epochs
        epochs = first, last, digest([last, offer])
        return msgspec.structs.replace(self, epochs=epochs, generation=self.generation + 1, agreed=offer)


class Staged(msgspec.Struct, frozen=True):
    """A change that waits for the other nodes."""

    rules: Rules
    version: Version
    # The tables that have other rows now.
    changed: tuple[str, ...] = ()


class Versions:
    def __init__(self, settings: RegionSettings) -> None:
        self._settings, self._folder = settings, settings.state / "versions"

    def first(self, plan: Plan, rules: Rules, *, is_new: bool = True) -> tuple[Version, Region]:
        """The placement must be of these very rules. It is made without evidence."""
        settings, content = self._settings, self._settings.placement.read_bytes()
        given = Deployment.from_json(content, str(settings.placement))
        deployment = fitted(given, replace(rules, evidence=False).compile() if rules.evidence else plan)
        nodes = nodes_of(deployment)
        for node in (*settings.nodes, *settings.controllers):
            if node not in nodes:
                hint = suggestion(node, nodes) or f" It uses {listed(sorted(nodes))}."
                raise ProgramError(f'The placement puts nothing on a node "{node[:200]}".{hint}')
        # A folder that has no version is from before there were controllers.
        controllers = list(settings.controllers) if is_new else []
        region = Region(plan, _fit(deployment, plan), settings.nodes, controllers)
        is_plain = given.manifest is None and not (rules.evidence or controllers)
        epoch = digest(placement_terms(given) if is_plain else region.terms)
        return Version(nodes, 0, zlib.crc32(content), controllers, (epoch, epoch, epoch)), region

    def region(self, version: Version, plan: Plan) -> Region:
        saved = Deployment.from_json(self.read(version.placement), str(self._folder))
        return Region(plan, fitted(saved, plan), self._settings.nodes, version.controllers)

    def propose(self, version: Version, region: Region, plan: Plan) -> tuple[Version, Region]:
        """From the operator's placement if that is new, and otherwise from the one that runs."""
        settings, content = self._settings, self._settings.placement.read_bytes()
        is_new = zlib.crc32(content) != version.given
        base = Deployment.from_json(content, str(settings.placement)) if is_new else _unbounded(region)
        proposed = Region(plan, _fit(base, plan), settings.nodes, settings.controllers)
        if strangers := [
            n for n in (*nodes_of(proposed.deployment), *settings.controllers) if n not in version.nodes
        ]:
            raise ProgramError(
                f"{strangers[0][:200]} is not among the nodes that run. "
                "To add one, start every node with a new --state."
            )
        changes = {"given": zlib.crc32(content), "controllers": list(settings.controllers)}
        return msgspec.structs.replace(version, **changes), proposed

    def saved(self, version: Version, region: Region) -> Version:
        return msgspec.structs.replace(version, placement=self.write(region.deployment.to_json().encode()))

    def write(self, content: bytes) -> int:
        make_folder(self._folder)
        if not (path := self._folder / str(checksum := zlib.crc32(content))).exists():
            replace_durably(path, content)
        return checksum

    def read(self, checksum: int) -> bytes:
        return (self._folder / str(checksum)).read_bytes()

    def stage(self, staged: Staged | None) -> None:
        if staged is None:
            (self._folder / _STAGED).unlink(missing_ok=True)
        else:
            replace_durably(self._folder / _STAGED, msgspec.msgpack.encode(staged))

    def staged(self, version: Version) -> Staged | None:
        if not (path := self._folder / _STAGED).exists():
            return None
        staged = msgspec.msgpack.decode(path.read_bytes(), type=Staged)
        return staged if staged.version.generation == version.generation else None

    def tidy(self, version: Version) -> None:
        """Once no checkpoint needs an earlier version, and nothing is staged."""
        wanted = {_RUNNING, str(version.placement), *(str(rows) for _, rows in version.tables.values())}
        for path in self._folder.iterdir():
            if path.name not in wanted:
                path.unlink()
        replace_durably(self._folder / _RUNNING, self.read(version.placement))


def _unbounded(region: Region) -> Deployment:
    """Without the limits that only repeat a query's bound, since the new rules may raise that."""
    limits = limits_by_stage(region.plan)
    units = (
        replace(unit, memory_limit=None) if unit.memory_limit == limits[unit.stage].memory else unit
        for unit in region.deployment.units
    )
    return replace(region.deployment, units=tuple(units))


def _fit(deployment: Deployment, plan: Plan) -> Deployment:
    """Units keep their names if they can, so that the channels need not change."""
    with suppress(ProgramError):
        return fitted(deployment, plan)
    from gridcep.placement.extension import extended

    return extended(deployment, plan)
