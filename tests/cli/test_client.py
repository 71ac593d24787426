import pytest

from gridcep.cli.client import Client
from gridcep.model.errors import ProgramError


@pytest.mark.parametrize("server", ["file://api", "mqtt://127.0.0.1:1", "://127.0.0.1:1"])
def test_an_address_that_is_not_http_is_a_usage_error(server):
    with pytest.raises(ProgramError, match="--http takes"):
        Client(server, None).call("GET", "/queries")
