"""`gridcep quality`: shows a running server's sources and policies, and answers its proposals."""

import json
from collections.abc import Iterator
from typing import Annotated, Any
from urllib.parse import quote

import typer

from gridcep.cli.client import Client, ServerAddress
from gridcep.cli.tokens import TokenFile
from gridcep.formats.writers import printable

commands = typer.Typer(
    help="Show a running server's sensors, and revise, accept or withdraw quality policies.",
    no_args_is_help=True,
)

_SHOWN_SWITCHES = 10

QueryName = Annotated[str, typer.Argument(metavar="QUERY")]


@commands.command()
def status(
    http: ServerAddress,
    as_json: Annotated[bool, typer.Option("--json", help="All of it, as GET /quality gives it.")] = False,
    token_file: TokenFile = None,
) -> None:
    """Print the sources, the policies with any proposals, and why the latest switches were made."""
    state = Client(http, token_file).call("GET", "/quality")
    print(json.dumps(state, indent=2) if as_json else "\n".join(map(printable, _lines(state))))


@commands.command()
def accept(query: QueryName, http: ServerAddress, token_file: TokenFile = None) -> None:
    """Make the proposal the query's policy."""
    client = Client(http, token_file)
    client.call("POST", f"{_path(query)}/accept")
    _show_policy(client, query)


@commands.command()
def withdraw(query: QueryName, http: ServerAddress, token_file: TokenFile = None) -> None:
    """Remove a query whose policy cannot be met."""
    removed = Client(http, token_file).call("POST", f"{_path(query)}/withdraw")["removed"]
    print(f"Withdrawn: {', '.join(removed)}.")


@commands.command()
def revise(
    query: QueryName,
    policy: Annotated[str, typer.Argument(metavar="POLICY", help="Such as 'accuracy < 3'.")],
    http: ServerAddress,
    token_file: TokenFile = None,
) -> None:
    """Give a query another policy. It keeps its state."""
    client = Client(http, token_file)
    client.call("PUT", _path(query), {"policy": policy})
    _show_policy(client, query)


def _path(query: str) -> str:
    return f"/quality/{quote(query, safe='')}"


def _show_policy(client: Client, query: str) -> None:
    policies = {each["query"].casefold(): each for each in client.call("GET", "/quality")["policies"]}
    found = policies.get(query.casefold())
    print(
        f"{found['query']} now has QUALITY {_one_line(found['policy'])}"
        if found
        else f"{query} now has no policy."
    )


def _lines(state: dict[str, Any]) -> Iterator[str]:
    yield f"Sources: {state['power_mw']:,.0f} mW now, {state['energy_joules']:,.1f} J so far"
    width = max((len(source["name"]) for source in state["sources"]), default=0)
    for source in state["sources"]:
        notes = [source["configuration"], ", ".join(source["targets"]), source["degraded"] and "degraded"]
        notes.append(source["battery"] is not None and f"battery {source['battery']:.0f}%")
        figures = f"{source['state']:<11} {source['energy_joules']:>10,.1f} J"
        yield f"  {source['name']:<{width}}  {figures}  {'; '.join(filter(None, notes))}".rstrip()
    yield "Policies:"
    for policy in state["policies"]:
        yield f"  {policy['query']}: {'met' if policy['met'] else 'NOT MET'}: {_one_line(policy['policy'])}"
        if not policy["met"]:
            yield f"    Cause: {policy['cause']}"
        if policy["proposal"] is not None:
            yield f"    Proposal: {_one_line(policy['proposal']) or 'no policy'}"
    yield f"Switches: {state['switch_count']:,}"
    for switch in state["switches"][-_SHOWN_SWITCHES:]:
        change = f"{switch['from'] or 'none'} -> {switch['to'] or 'none'}"
        yield f"  {switch['time'][:19]}  {switch['target'] or switch['stream']}: {change}: {switch['reason']}"


def _one_line(text: str) -> str:
    return " ".join(text.split())
