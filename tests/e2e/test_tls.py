"""TLS on every port of one `opserve serve`, and the messages when its files are wrong."""

import asyncio
import contextlib
import re
import socket
import ssl
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from datetime import datetime
from pathlib import Path

import grpc
import psutil
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

import opserve_client as opserve
from opserve_client import Tls
from opserve_server.base.config.loading import load_config, load_proxy_settings
from opserve_server.base.errors import StartupError
from tests.support.certificates import Authority, serving
from tests.support.servers import FREE_PORTS, Server, bearer, request

pytestmark = pytest.mark.slow

KEY = "sesame-55d0a1"
FEED = {"measurements": [5.1, 3.5, 1.4, 0.2]}


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def outsider(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("theirs")).issue("outsider")


@pytest.fixture(scope="module")
def secure(authority):
    files = authority.issue("127.0.0.1")
    # As an editor on Windows saves them.
    for file in (files.cert, files.key):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    flags = ("--model", "builtin:example", "--metrics-port", 0, "--proxy-processes", 1, "--api-key", KEY)
    server = Server("serve", *FREE_PORTS, *flags, *serving(files), api_key=KEY, tls=authority.issue("caller"))
    try:
        yield server.ready()
    finally:
        server.stop()


def test_http_and_both_clients_work_over_tls(secure):
    async def call():
        async with opserve.AsyncClient(secure.grpc, api_key=KEY, tls=secure.tls) as client:
            return await client.predict(FEED)

    with secure.client() as client:
        results = [client.predict(FEED), asyncio.run(call()), secure.predict("example", FEED).result]
    assert [list(result["species"]) for result in results] == [["setosa"]] * 3
    assert f"https://{secure.http}/example/prediction" in secure.log
    assert KEY not in secure.log + repr([child.cmdline() for child in secure.children()])


def test_every_port_asks_for_a_certificate_and_the_proxy_keeps_off_the_network(secure):
    processes = [psutil.Process(secure.process.pid), *secure.children()]
    ports = {each.laddr.port for process in processes for each in process.net_connections() if each.status == "LISTEN"}
    assert {f"127.0.0.1:{port}" for port in ports} == {secure.http, secure.grpc, secure.metrics}
    context = ssl.create_default_context(cafile=secure.tls.ca)
    # In 1.3, a caller learns of its refusal only after the handshake.
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    for port in ports:
        with pytest.raises((ssl.SSLError, ConnectionError)) as failure:
            context.wrap_socket(socket.create_connection(("127.0.0.1", port)), server_hostname="127.0.0.1")
        assert not isinstance(failure.value, ssl.SSLCertVerificationError)
    [private] = {each.laddr for each in processes[0].net_connections("unix") if each.laddr}
    assert stat.S_IMODE(Path(private).parent.stat().st_mode) == 0o700


def test_the_metrics_port_has_only_metrics_under_the_same_locks(secure):
    def get(path, key=KEY):
        return request(secure.metrics, "GET", path, None, bearer(key), secure.tls)

    assert b'opserve_ready{model="example",version="1"} 1' in get("/metrics").body
    get("/metrics", None).error(401)
    for path in ("/", "/example/metadata", "/health/live", "/v2"):
        assert "only GET /metrics" in get(path).error(404)


def test_a_client_is_told_why_the_handshake_failed(secure, outsider):
    other_name = {"channel_options": {"grpc.default_authority": "other.example"}}
    for options, cause in (
        ({"tls": replace(secure.tls, ca=outsider.ca)}, "not signed by a CA that this caller trusts"),
        ({"tls": Tls()}, "not signed by a CA that this caller trusts"),
        ({"tls": Tls(secure.tls.ca)}, "wants a client certificate"),
        ({"tls": replace(outsider, ca=secure.tls.ca)}, "wants a client certificate from a CA that it trusts"),
        ({"tls": None}, "takes only TLS"),
        (other_name, "certificate is for another name"),
    ):
        with secure.client(**options) as client, pytest.raises(opserve.Unavailable, match=cause):
            client.status()


def test_a_client_is_told_that_it_called_the_https_port(secure):
    client = opserve.Client(secure.http, tls=secure.tls)
    with client, pytest.raises(opserve.Unavailable, match="that is the HTTP port"):
        client.status()


def test_a_client_is_told_of_a_server_with_no_certificate_or_an_old_one(authority):
    old = authority.issue("localhost", not_after=datetime(2020, 1, 1))
    server = grpc.server(ThreadPoolExecutor(1))
    credentials = grpc.ssl_server_credentials([(old.key.read_bytes(), old.cert.read_bytes())])
    causes = {
        server.add_insecure_port("127.0.0.1:0"): "does not speak TLS",
        server.add_secure_port("127.0.0.1:0", credentials): "its certificate is out of date",
    }
    server.start()
    try:
        for port, cause in causes.items():
            client = opserve.Client(f"127.0.0.1:{port}", tls=Tls(authority.ca))
            with client, pytest.raises(opserve.Unavailable, match=cause):
                client.status()
    finally:
        server.stop(0)


def test_https_refuses_a_certificate_from_another_ca(secure, outsider):
    with pytest.raises((ssl.SSLError, ConnectionError)):
        request(secure.http, "GET", "/health/live", tls=replace(outsider, ca=secure.tls.ca))
    with pytest.raises(ssl.SSLCertVerificationError):
        request(secure.http, "GET", "/health/live", tls=replace(secure.tls, ca=outsider.ca))


def test_files_that_cannot_work_are_named_by_the_server_the_proxy_and_the_client(authority, outsider, tmp_path):
    good = authority.issue("good")
    der, marked, encrypted = tmp_path / "cert.der", tmp_path / "marked.pem", tmp_path / "encrypted.key"
    marked.write_text(good.cert.read_text(), "utf-8-sig")
    der.write_bytes(ssl.PEM_cert_to_DER_cert(good.cert.read_text()))
    encrypted.write_bytes(
        serialization.load_pem_private_key(good.key.read_bytes(), None).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"x")
        )
    )
    for role, file, fault in (
        ("cert", tmp_path / "lost.pem", "cannot be read: No such file"),
        ("key", tmp_path, "cannot be read: Is a directory"),
        ("cert", der, "holds no PEM certificate"),
        ("cert", marked, "starts with a byte order mark"),
        ("ca", good.key, "holds no PEM certificate"),
        ("key", good.cert, "holds no PEM private key"),
        ("key", outsider.key, "is not the key of the first certificate"),
        ("key", authority.issue("rsa", key_type=trustme.KeyType.RSA).key, "is not the key of the first certificate"),
        ("key", encrypted, "is encrypted"),
    ):
        bad, expected = replace(good, **{role: file}), re.escape(f"{role}: {file} {fault}")
        ca, cert, key = map(str, astuple(bad))
        with pytest.raises(StartupError, match=f"--tls-(client-)?{expected}"):
            load_config(None, ["builtin:example"], [], {"tls_client_ca": ca, "tls_cert": cert, "tls_key": key})
        with pytest.raises(StartupError, match=f"--upstream-{expected}"):
            load_proxy_settings(None, {"upstream_ca": ca, "upstream_cert": cert, "upstream_key": key})
        with pytest.raises(ValueError, match=f"Tls.{expected}"):
            opserve.Client(tls=bad)


@pytest.mark.parametrize(
    ("key", "fault"),
    [
        (rsa.generate_private_key(65537, 2048), None),
        (ec.generate_private_key(ec.SECP384R1()), None),
        (ec.generate_private_key(ec.SECP521R1()), "has a kind of key that cannot be served"),
        (ec.generate_private_key(ec.SECP256R1()), "is a version 1 certificate"),
    ],
)
def test_a_certificate_that_the_servers_cannot_use_is_refused(tmp_path, key, fault):
    name, now = x509.Name.from_rfc4514_string("CN=a"), datetime.now()
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now).sign(key, hashes.SHA256())
    der = certificate.public_bytes(serialization.Encoding.DER)
    if fault and "version 1" in fault:
        der = der.replace(bytes.fromhex("a003020102"), bytes.fromhex("a003020100"), 1)
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    both = tmp_path / "both.pem"
    both.write_text(pem.decode() + ssl.DER_cert_to_PEM_cert(der))
    with pytest.raises(StartupError, match=fault) if fault else contextlib.nullcontext():
        assert load_proxy_settings(None, {"tls_cert": str(both), "tls_key": str(both)}).tls_cert == str(both)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tls_cert": "a.pem"}, "--tls-cert needs --tls-key too"),
        ({"tls_key": "a.pem"}, "--tls-key needs --tls-cert too"),
        ({"tls_client_ca": "a.pem"}, "--tls-client-ca needs --tls-cert"),
        ({"tls_cert": "a.pem", "tls_key": "a.pem", "brpc_port": 0}, "--brpc-port cannot go with --tls-cert"),
        ({"tls_cert": "a.pem", "tls_key": "-----BEGIN PRIVATE KEY-----"}, "--tls-key is PEM text; expected the path"),
    ],
)
def test_tls_is_never_half_on(flags, message):
    with pytest.raises(StartupError, match=message):
        load_config(None, ["builtin:example"], [], flags)
