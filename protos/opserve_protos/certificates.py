"""Reads PEM files for TLS. gRPC and granian would fail on a bad one later, and not say why."""

import codecs
import os
import ssl
from pathlib import Path
from typing import NoReturn, TypeAlias

File: TypeAlias = str | os.PathLike[str]
# A private key, and its certificate chain.
Identity: TypeAlias = tuple[bytes, bytes]


def read_tls(ca: File | None, cert: File | None, key: File | None, *names: str) -> tuple[bytes | None, Identity | None]:
    """What is in those of the files that are given. `names` has their settings', for messages. Raises ValueError."""
    ca_name, cert_name, key_name = names
    identity = _read_identity(cert, key, cert_name, key_name)
    return _read_certificates(ca, ca_name) if ca is not None else None, identity


def _read_certificates(file: File, name: str) -> bytes:
    pem = _read(file, name)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode("ascii", "ignore"))
    except (ssl.SSLError, ValueError):
        raise ValueError(f'{name}: {file} holds no PEM certificate, which starts "-----BEGIN CERTIFICATE"') from None
    return pem


def _read_identity(cert: File | None, key: File | None, cert_name: str, key_name: str) -> Identity | None:
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        given, lacking = (key_name, cert_name) if cert is None else (cert_name, key_name)
        raise ValueError(f"{given} needs {lacking} too")
    private_key, chain = _read(key, key_name), _read_certificates(cert, cert_name)

    def refuse_password() -> NoReturn:
        raise ValueError(f"{key_name}: {key} is encrypted; decrypt it with `openssl pkey`")

    if b"PRIVATE KEY-----" not in private_key:
        raise ValueError(f'{key_name}: {key} holds no PEM private key, which starts "-----BEGIN PRIVATE KEY"')
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, refuse_password)
    except ssl.SSLError as fault:
        # The second is OpenSSL's word for a key of another algorithm.
        if fault.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ValueError(f"{key_name}: {key} is not the key of the first certificate in {cert}") from None
        raise ValueError(f"{key_name}: {key} cannot be used with {cert}: {fault.reason or 'it is damaged'}") from None
    return private_key, chain


def _read(file: File, name: str) -> bytes:
    if "-----BEGIN" in os.fspath(file):
        raise ValueError(f"{name} is PEM text; expected the path of a file that holds it")
    try:
        pem = Path(file).read_bytes()
    except OSError as fault:
        raise ValueError(f"{name}: {file} cannot be read: {fault.strerror}") from None
    if pem.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError(f"{name}: {file} starts with a byte order mark; save it as plain ASCII")
    return pem
