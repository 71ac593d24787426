"""One HTTP POST for each result. Redirects and proxies are not followed, so a token goes only where told."""

import base64
import http.client
from collections.abc import Sequence
from urllib.parse import quote

from gridcep.connectors.live.address import CREDENTIAL_OPTIONS, Address
from gridcep.connectors.live.contract import Outage, Refused, Result
from gridcep.connectors.live.payloads import Envelope
from gridcep.connectors.live.tls import tls_context
from gridcep.model.errors import ProgramError

_ANSWER_SECONDS = 10
_LONGEST_ANSWER = 65_536
# These find fault with the result. Others, such as 401 and 404, would meet every result alike.
_REFUSALS = (400, 409, 413, 422)


class WebhookSink:
    batch_size = 1
    columns = ()

    def __init__(self, address: Address, stream: str) -> None:
        address.allow((*CREDENTIAL_OPTIONS, "token_env", "token_file", "ca", "format"))
        self._envelope = Envelope(stream, address.choice("format", Envelope.FORMATS))
        self._path = quote("/" + address.path.removeprefix("/"), safe="/?&=%:@+,;$!*'()~")
        self._headers = {"Content-Type": self._envelope.content_type, **_authorization(address)}
        self._connection = _connection(address)

    def send(self, results: Sequence[Result]) -> None:
        for result in results:
            reused = self._connection.sock is not None
            try:
                status = self._post(result)
            except Outage:
                # The other side may just have closed a connection that lay unused.
                if not reused:
                    raise
                status = self._post(result)
            if not 200 <= status < 300:
                raise (Refused if status in _REFUSALS else Outage)(f"it answered with status {status}")

    def close(self) -> None:
        self._connection.close()

    def _post(self, result: Result) -> int:
        headers = {**self._headers, "Idempotency-Key": quote(result.id)}
        try:
            self._connection.request("POST", self._path, self._envelope.wrap(result), headers)
            response = self._connection.getresponse()
            response.read(_LONGEST_ANSWER)
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            raise Outage(getattr(error, "strerror", None) or type(error).__name__) from None
        if not response.isclosed():
            self._connection.close()
        return response.status


def _connection(address: Address) -> http.client.HTTPConnection:
    if address.scheme == "http":
        return http.client.HTTPConnection(*address.host_and_port(80), timeout=_ANSWER_SECONDS)
    context = tls_context(address)
    return http.client.HTTPSConnection(*address.host_and_port(443), timeout=_ANSWER_SECONDS, context=context)


def _authorization(address: Address) -> dict[str, str]:
    if (token := address.secret("token")) is not None:
        if not (token.isascii() and token.isprintable()):
            raise ProgramError(f"{address}: the token must be one line of ASCII.")
        return {"Authorization": f"Bearer {token}"}
    if "user" in address.options:
        login = f"{address.options['user']}:{address.secret('password') or ''}"
        return {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
    return {}
