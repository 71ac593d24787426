"""The whole application: its queries and the stages behind them."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from gridcep.model.errors import Place, ProgramError, suggestion
from gridcep.model.events import DEFAULT_PRIORITY
from gridcep.model.qos import Qos, QualityTerm
from gridcep.plan.basic import Source
from gridcep.plan.stage import Stage


@dataclass(frozen=True)
class Query:
    """A derived stream. A bare SELECT is named "result"."""

    name: str
    stage: Stage
    stratum: int
    # The streams, tables and contexts that it names.
    reads: tuple[str, ...] = ()
    qos: Qos = field(default_factory=Qos)
    quality: tuple[QualityTerm, ...] = ()
    # The statement as written.
    text: str = ""
    place: Place | None = None
    # Whether a quality controller adds the column BELOW_QUALITY to its results.
    marked: bool = False


@dataclass(frozen=True)
class Plan:
    """Sources and queries stand in the order of their declaration."""

    sources: tuple[Source, ...]
    queries: tuple[Query, ...]
    timezone: str = "UTC"
    # In lower case, the queries that keep the layout of their saved state.
    pinned: tuple[str, ...] = ()

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        """Each once, and after those that feed it."""
        return upstream([*self.sources, *(query.stage for query in self.queries)])

    @cached_property
    def priorities(self) -> Mapping[str, int]:
        """Each stage's priority by id: the most urgent of its operands and of the queries it serves."""
        own: dict[str, int] = {}
        for stage in self.stages:
            inherited = (own[source.id] for source in stage.inputs)
            own[stage.id] = (
                stage.priority if isinstance(stage, Source) else min(inherited, default=DEFAULT_PRIORITY)
            )
        served: dict[str, int] = {}
        for query in self.queries:
            level = query.qos.priority or own[query.stage.id]
            if own[query.stage.id] < DEFAULT_PRIORITY:
                level = min(level, own[query.stage.id])
            for stage in upstream([query.stage]):
                served[stage.id] = min(level, served.get(stage.id, level))
        return own | served

    @cached_property
    def own_stages(self) -> Mapping[str, tuple[Stage, ...]]:
        """For each query, the stages between the streams that it reads and its results, inputs first."""
        streams = {source.id for source in self.sources} | {query.stage.id for query in self.queries}
        return {query.name: upstream([query.stage], stop=streams) for query in self.queries}

    def query(self, name: str) -> Query:
        for query in self.queries:
            if query.name.casefold() == name.casefold():
                return query
        names = [query.name for query in self.queries]
        raise ProgramError(f'There is no query "{name}".{suggestion(name, names) or _listed(names)}')

    def selected(self, name: str | None) -> Query:
        """The query of this name, or else the last one."""
        if not self.queries:
            raise ProgramError("The program has no query. Add a SELECT, or a CREATE STREAM name AS SELECT.")
        return self.queries[-1] if name is None else self.query(name)

    def source(self, name: str) -> Source:
        for source in self.sources:
            if source.name.casefold() == name.casefold():
                return source
        names = [source.name for source in self.sources]
        raise ProgramError(f'The program has no input "{name}".{suggestion(name, names) or _listed(names)}')


def upstream(stages: Iterable[Stage], stop: Container[str] = ()) -> tuple[Stage, ...]:
    """These stages and all that feed them, short of the ids in `stop`: each once, and after its inputs."""
    done: dict[str, Stage] = {}
    for root in stages:
        pending = [root]
        while pending:
            stage = pending[-1]
            waiting = [source for source in stage.inputs if source.id not in done and source.id not in stop]
            if waiting and stage.id not in done:
                pending.extend(reversed(waiting))
            else:
                done.setdefault(stage.id, pending.pop())
    return tuple(done.values())


def stages_on_tables(plan: Plan) -> set[str]:
    """The ids of the stages that no stream reaches."""
    found: set[str] = set()
    for stage in plan.stages:
        if stage.is_table if isinstance(stage, Source) else all(s.id in found for s in stage.inputs):
            found.add(stage.id)
    return found


def _listed(names: list[str]) -> str:
    return f" It has: {', '.join(names[:20])}." if names else ""
