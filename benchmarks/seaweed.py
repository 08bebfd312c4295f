"""A real S3 server, SeaweedFS, on loopback: started, stopped, frozen and filled by the tests and the soak."""

import contextlib
import hashlib
import hmac
import http.client
import json
import re
import signal
import socket
import subprocess
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote, urlencode

_TOOLS = Path(__file__).parents[1] / ".tools"
WEED = _TOOLS / "seaweedfs/bin/weed"
# The `opserve` command with the storage extra. tests/real/tools.mk installs both.
OPSERVE_WITH_STORAGE = (str(_TOOLS / "storage/bin/python"), "-m", "opserve_server")
ACCESS_KEY, SECRET_KEY, _REGION = "dummy-access-key", "dummy-secret-key", "us-east-1"
_SERVICES = ("master", "volume", "filer", "s3")


class Seaweed:
    """`start` after `stop` brings back the same objects at the same address."""

    def __init__(self, folder: Path, bucket: str = "models") -> None:
        self._folder, self.bucket = folder, bucket
        flags = [f"-{service}.{port}" for service in _SERVICES for port in ("port", "port.grpc")]
        with contextlib.ExitStack() as held:
            probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in flags]
            self._ports = {flag: probe.getsockname()[1] for flag, probe in zip(flags, probes, strict=True)}
        self.address = f"127.0.0.1:{self._ports['-s3.port']}"
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def environment(self) -> dict[str, str]:
        """For a server that is to read from it, and to look nowhere else for credentials."""
        return {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": _REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def start(self, timeout_s: float = 90) -> "Seaweed":
        """Returns once the bucket takes an upload."""
        folder = self._folder
        folder.mkdir(parents=True, exist_ok=True)
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "List", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [
            *(str(WEED), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-s3", "-s3.config=s3.json", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
            *("-master.volumeSizeLimitMB=256", "-volume.max=64", "-volume.minFreeSpace=0", "-master.peers=none"),
            *(f"{flag}={port}" for flag, port in self._ports.items()),
        ]
        with (folder / "weed.log").open("ab") as log:
            self._process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        deadline = time.monotonic() + timeout_s
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self._request("PUT", "")
            with contextlib.suppress(OSError):
                self.put(".started", bytes(4096))
                return self
            time.sleep(0.2)
        self.stop()
        raise RuntimeError(f"SeaweedFS did not start: {(folder / 'weed.log').read_text()[-2000:]}")

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """In this block it accepts connections and answers nothing."""
        assert self._process
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def url(self, key: str) -> str:
        return f"s3://{self.bucket}/{key}"

    def put(self, key: str, contents: bytes) -> None:
        self._request("PUT", f"/{key}", contents)

    def put_in_parts(self, key: str, parts: Iterable[bytes]) -> None:
        """As `aws s3 cp` uploads a file of over 8 MB. The object's ETag is then not its MD5."""
        begun = self._request("POST", f"/{key}", uploads="").decode()
        upload, listed = re.findall("<UploadId>(.+)</UploadId>", begun)[0], ""
        for number, part in enumerate(parts, 1):
            self._request("PUT", f"/{key}", part, partNumber=str(number), uploadId=upload)
            listed += f'<Part><PartNumber>{number}</PartNumber><ETag>"{hashlib.md5(part).hexdigest()}"</ETag></Part>'
        ending = f"<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>"
        self._request("POST", f"/{key}", ending.encode(), uploadId=upload)

    def put_folder(self, prefix: str, folder: Path) -> None:
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            self.put(f"{prefix}/{file.relative_to(folder)}", file.read_bytes())

    def delete(self, key: str) -> None:
        self._request("DELETE", f"/{key}")

    def _request(self, method: str, key: str, body: bytes = b"", **parameters: str) -> bytes:
        """Signed with AWS Signature Version 4, so that its users need no S3 library. Raises OSError."""
        path, now = quote(f"/{self.bucket}{key}"), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        digest, scope = hashlib.sha256(body).hexdigest(), f"{now[:8]}/{_REGION}/s3/aws4_request"
        headers = {"host": self.address, "x-amz-content-sha256": digest, "x-amz-date": now}
        signed, query = ";".join(headers), urlencode(sorted(parameters.items()))
        lines = [method, path, query, *(f"{name}:{value}" for name, value in headers.items()), "", signed, digest]
        text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n" + hashlib.sha256("\n".join(lines).encode()).hexdigest()
        signature = f"AWS4{SECRET_KEY}".encode()
        for part in (*scope.split("/"), text):
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={ACCESS_KEY}/{scope}, SignedHeaders={signed}, Signature={signature.hex()}"
        )
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=30)) as connection:
            connection.request(method, f"{path}?{query}".rstrip("?"), body, headers)
            if (reply := connection.getresponse()).status >= 300:
                raise OSError(f"{method} {path} gave {reply.status}: {reply.read()[:300]!r}")
            return reply.read()
