"""`gridcep why`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

import typer

from gridcep.cli import job_options as shared
from gridcep.cli.file_options import FileFlags, with_file_flags
from gridcep.cli.tokens import TokenFile
from gridcep.formats.writers import printable
from gridcep.model.errors import ProgramError
from gridcep.runtime.why import ask_files
from gridcep.trace.answer import Question
from gridcep.trace.wording import listed

App = Annotated[
    Path | None, typer.Argument(metavar="[APP.sql]", help="The application, unless --http is given.")
]
QueryName = Annotated[str, typer.Option("--query", metavar="NAME", help="The query to ask about.")]
Keys = Annotated[
    list[str] | None,
    typer.Option("--key", metavar="[COLUMN=]VALUE", help="May repeat. Default: all keys."),
]
Start = Annotated[str | None, typer.Option("--from", metavar="TIME", help="The start of the range.")]
End = Annotated[str | None, typer.Option("--to", metavar="TIME", help="The end of the range, included.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the answer as JSON.")]
Server = Annotated[
    str | None,
    typer.Option("--http", metavar="HOST:PORT", help="Ask a running server, and no files; or a URL."),
]


@with_file_flags
def command(
    query: QueryName,
    app: App = None,
    keys: Keys = None,
    start: Start = None,
    end: End = None,
    as_json: AsJson = False,
    http: Server = None,
    token_file: TokenFile = None,
    inputs: shared.Inputs = None,
    tables: shared.Tables = None,
    until: shared.Until = None,
    *,
    flags: FileFlags,
) -> None:
    """Explain why a query did or did not fire, for a key and a time range."""
    timezone = flags.timezone
    question = Question(query, tuple(keys or ()), start, end)
    if http is not None:
        if any((app, inputs, tables, until, timezone != "UTC", flags.given.keys() - {"timezone"})):
            raise ProgramError(
                "A server replays its own rules and input. Leave out APP.sql and the files' flags."
            )
        answer = _ask_server(http, token_file, question)
    elif app is None:
        raise ProgramError("Give APP.sql with its --input files, or a running server with --http HOST:PORT.")
    else:
        answer = ask_files(shared.open_job(app, inputs, tables, flags, timezone), question, until)
    print(json.dumps(answer, indent=2) if as_json else "\n".join(map(printable, _lines(answer))))


def _ask_server(http: str, token_file: Path | None, question: Question) -> Any:
    from gridcep.cli.client import Client

    given = {"query": question.query, "key": question.keys, "from": question.start, "to": question.end}
    parameters = urlencode({name: value for name, value in given.items() if value}, doseq=True)
    return Client(http, token_file).call("GET", f"/why?{parameters}")


def _lines(answer: dict[str, Any]) -> Iterator[str]:
    yield answer["summary"]
    yield from answer["notes"]
    yield ""
    for step in answer["steps"]:
        yield from _step_lines(step)
    if answer["results"]:
        yield from ("", "Results")
        yield from (f"  {result['time']}  {listed(result['values'])}" for result in answer["results"])
        if more := answer["fired"] - len(answer["results"]):
            yield f"  and {more:,} more"
    if answer["losses"]:
        yield from ("", "Losses")
    for loss in answer["losses"]:
        yield f"  {loss['kind']:<8} {loss['stream']}, {loss['origin']}: {loss['cause']}"
        if loss["text"]:
            yield f"{'':<13}{loss['text']}"
    if (reach := answer["reach"])["from"] is not None:
        yield from ("", f"Replayed the input from {reach['from']} to {reach['to']}.")


def _step_lines(step: dict[str, Any]) -> Iterator[str]:
    if step["kind"] == "source":
        yield f"{step['stream']}: {step['entered']:,} in"
        return
    yield f"{step['stream']}, {step['description']}: {step['entered']:,} in, {step['passed']:,} out"
    for finding in step["findings"]:
        yield f"  {finding['outcome']:<8} {finding['text']}"
        for event in finding["events"]:
            words = ("+" if event["taken"] else "-", event["time"], event["role"], listed(event["values"]))
            yield " " * 13 + "  ".join(filter(None, words))
    if step["omitted"]:
        yield f"  and {step['omitted']:,} more; ask for a key or a shorter range"
