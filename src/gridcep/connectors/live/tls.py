"""The certificates that an address names."""

import ssl

from gridcep.connectors.live.address import Address
from gridcep.model.errors import ProgramError


def tls_context(address: Address) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=address.existing_file("ca"))
        if certificate := address.existing_file("cert"):
            context.load_cert_chain(certificate, address.existing_file("key"), password="")
    except OSError as error:
        raise ProgramError(f"{address}: cannot load the certificates: {error}") from None
    return context
