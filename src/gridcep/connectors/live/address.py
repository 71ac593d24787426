"""The URLs of sources and sinks, and the secrets that they point to. No message here quotes a secret."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from gridcep.model.errors import ProgramError, suggestion

CREDENTIAL_OPTIONS = ("user", "password_env", "password_file")
TLS_OPTIONS = ("ca", "cert", "key")

_LOCAL_SCHEMES = ("file", "replay", "sqlite", "python")
_NETWORK_URL = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]*)://(?:(?P<login>[^/]*)@)?(?P<hosts>[^/?#]*)(?P<rest>.*)", re.DOTALL
)
_HOST = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>\d{1,5}))?")


@dataclass(frozen=True, repr=False)
class Address:
    """A plain path has the scheme "file". `str` gives a form that is safe to show."""

    scheme: str
    path: str
    hosts: str = ""
    options: Mapping[str, str] = field(default_factory=dict)
    inline_password: str | None = None

    def __str__(self) -> str:
        if self.scheme == "file":
            return self.path
        if self.scheme in _LOCAL_SCHEMES:
            return f"{self.scheme}:{self.path}"
        # A webhook's path is often its secret.
        return f"{self.scheme}://{self.hosts}" + ("" if self.scheme.startswith("http") else f"/{self.path}")

    def allow(self, known: Collection[str]) -> None:
        for name in self.options:
            if name in ("password", "token"):
                raise ProgramError(f"{self}: give a secret as {name}_env=VARIABLE or {name}_file=PATH.")
            if name not in known:
                hint = suggestion(name, known) or f" It takes: {', '.join(known) or 'none'}."
                raise ProgramError(f'{self} has no option "{name[:40]}".{hint}')

    def host_and_port(self, default_port: int) -> tuple[str, int]:
        host = _HOST.fullmatch(self.hosts)
        assert host is not None
        return host["v6"] or host["name"], int(host["port"] or default_port)

    def choice(self, name: str, choices: tuple[str, ...]) -> str:
        """The first choice is the default."""
        value = self.options.get(name, choices[0])
        if value not in choices:
            raise ProgramError(f"{self}: {name} must be one of {', '.join(choices)}.")
        return value

    def positive_number(self, name: str, default: float) -> float:
        try:
            value = float(self.options.get(name, default))
        except ValueError:
            value = 0
        if not value > 0:
            raise ProgramError(f"{self}: {name} must be a number above 0.")
        return value

    def existing_file(self, name: str) -> str | None:
        path = self.options.get(name)
        if path is not None and not Path(path).is_file():
            raise ProgramError(f"{self}: the {name} file {path} does not exist.")
        return path

    def secret(self, name: str) -> str | None:
        """From the variable in the option NAME_env, or the file in NAME_file."""
        if (variable := self.options.get(f"{name}_env")) is not None:
            if variable not in os.environ:
                raise ProgramError(f"{self}: the environment variable that {name}_env names is not set.")
            return os.environ[variable]
        if (path := self.options.get(f"{name}_file")) is not None:
            return read_secret(Path(path))
        return self.inline_password if name == "password" else None


def read_secret(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except OSError as error:
        raise ProgramError(f"Cannot read the secret in {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ProgramError(f"The secret in {path} is not UTF-8 text.") from None


STANDARD_OUTPUT = Address("file", "-")


def parse_address(text: str) -> Address:
    scheme, colon, rest = text.partition(":")
    if colon and scheme in _LOCAL_SCHEMES:
        path, _, query = rest.removeprefix("//").partition("?")
        return Address(scheme, path, options=_options(query))
    url = _NETWORK_URL.fullmatch(text)
    if url is None:
        return Address("file", text)
    scheme = url["scheme"].lower()
    hosts = url["hosts"].split(",") if scheme.startswith("kafka") else [url["hosts"]]
    if not all((host := _HOST.fullmatch(part)) and 0 < int(host["port"] or 1) < 2**16 for part in hosts):
        raise ProgramError(f"A {scheme} URL has the form {scheme}://HOST:PORT/..., with a port below 65536.")
    # "#" is a wildcard to MQTT, and "?" belongs to a webhook's own URL.
    if scheme.startswith("http"):
        path, _, query = url["rest"].partition("#")
    else:
        path, _, query = url["rest"].removeprefix("/").partition("?")
        path = unquote(path)
    options = _options(query)
    user, colon, password = (url["login"] or "").partition(":")
    if user:
        options["user"] = unquote(user)
    return Address(scheme, path, url["hosts"], options, unquote(password) if colon else None)


def _options(query: str) -> dict[str, str]:
    pairs = (option.partition("=") for option in query.split("&") if option)
    return {unquote(name): unquote(value) for name, _, value in pairs}
