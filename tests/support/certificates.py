"""Certificates made on the spot."""

import trustme

from opserve_client import Tls


class Authority:
    """A CA whose files lie in `folder`."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self._folder, self._ca = folder, trustme.CA()
        self.ca = folder / "ca.pem"
        self._ca.cert_pem.write_to_path(self.ca)

    def issue(self, name, *other_names, **options):
        """The files of one who is `name`, and who trusts this CA."""
        issued = self._ca.issue_cert(name, *other_names, **options)
        tls = Tls(self.ca, self._folder / f"{name}.pem", self._folder / f"{name}.key")
        issued.cert_chain_pems[0].write_to_path(tls.cert)
        issued.private_key_pem.write_to_path(tls.key)
        return tls


def serving(tls):
    """The flags of a server with these files, which asks callers for certificates too."""
    return "--tls-cert", tls.cert, "--tls-key", tls.key, "--tls-client-ca", tls.ca
