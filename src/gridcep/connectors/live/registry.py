"""A schema registry with Confluent's API."""

import base64
import re
import ssl
import urllib.request
from http.client import HTTPException
from urllib.parse import quote, urlsplit

import msgspec

from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import Outage
from gridcep.formats.payloads.registered import Schema
from gridcep.model.errors import ProgramError

REGISTRY_OPTIONS = (
    "registry",
    "registry_user",
    "registry_password_env",
    "registry_password_file",
    "registry_ca",
)
_ANSWER_SECONDS = 10
_MOST_BYTES = 4 << 20
_MOST_REFERENCES = 100


class _Reference(msgspec.Struct):
    name: str
    subject: str
    version: int


class _Answer(msgspec.Struct):
    schema: str
    references: list[_Reference] | None = None


class Registry:
    def __init__(self, address: Address) -> None:
        self._url = address.options["registry"].rstrip("/")
        if not self._url.startswith(("http://", "https://")) or "@" in self._url:
            raise ProgramError(
                f"{address}: the registry is http://HOST:PORT, and its login is registry_user."
            )
        self.label = f"The registry at {urlsplit(self._url).netloc}"
        self._headers = {}
        if (user := address.options.get("registry_user")) is not None:
            login = f"{user}:{address.secret('registry_password') or ''}"
            self._headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        # Without the handler of redirects, which would take the login elsewhere.
        self._opener = urllib.request.OpenerDirector()
        tls = ssl.create_default_context(cafile=address.existing_file("registry_ca"))
        for handler in (urllib.request.HTTPHandler(), urllib.request.HTTPSHandler(context=tls)):
            self._opener.add_handler(handler)

    def schema(self, number: int) -> Schema | None:
        """None if it has none of that id. It waits for the answer, and raises Outage."""
        references: dict[str, str] = {}
        asked: set[str] = set()

        def gather(answer: _Answer) -> None:
            for each in answer.references or ():
                if each.name not in asked and len(asked) < _MOST_REFERENCES:
                    asked.add(each.name)
                    if found := self._get(f"subjects/{quote(each.subject, safe='')}/versions/{each.version}"):
                        gather(found)
                        references[each.name] = found.schema

        if (answer := self._get(f"schemas/ids/{number}")) is None:
            return None
        gather(answer)
        return Schema(answer.schema, references)

    def _get(self, path: str) -> _Answer | None:
        request = urllib.request.Request(f"{self._url}/{path}", headers=self._headers)
        try:
            with self._opener.open(request, timeout=_ANSWER_SECONDS) as response:
                body = response.read(_MOST_BYTES)
            # Any other 404 says that the address is wrong, for which no message should be rejected.
            if response.status == 404 and b'"error_code"' in body and re.search(rb"\b4040[123]\b", body):
                return None
            if response.status != 200:
                raise Outage(f"it answers {response.status} {response.reason}")
            return msgspec.json.decode(body, type=_Answer)
        except (OSError, HTTPException, msgspec.MsgspecError, ValueError) as error:
            raise Outage(str(getattr(error, "reason", error))) from None
