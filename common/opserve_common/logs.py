"""The log that every process shares: one entry for each event, as text or as JSON."""

import datetime
import json
import logging
import re
import sys
import sysconfig

_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029]")
_ACCESS = logging.getLogger("access")
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class _Formatter(logging.Formatter):
    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process, self._as_json = process, as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname, record.getMessage()
        extra = {"request_id": request_id} if (request_id := getattr(record, "request_id", "")) else {}
        if self._as_json:
            extra |= getattr(record, "fields", {})
        if record.exc_info:
            extra["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps({"time": time, "level": level, "process": self._process, "message": message, **extra})
        first = f"{time} {level} {self._process}: {message}" + (f" request_id={request_id}" if request_id else "")
        # Only an entry's first line starts at the margin, so no text in a traceback can pass for an entry.
        lines = [first, *extra["traceback"].split("\n")] if record.exc_info else [first]
        return "\n    ".join(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], line) for line in lines)


def _is_wanted(record: logging.LogRecord) -> bool:
    """Passes only the warnings and errors of libraries."""
    if record.levelno >= logging.WARNING or record.name == "root" or not record.pathname.startswith(_LIBRARY_FOLDERS):
        return True
    return logging.getLogger(record.name.partition(".")[0]).level != logging.NOTSET


def hear_from(module: str) -> None:
    """Log what the package of `module` says at the chosen level, even if it is installed as a library."""
    logging.getLogger(module.partition(".")[0]).setLevel(logging.getLogger().level)


def log_access(call: str, outcome: str | int, team: str, request_id: str = "", seconds: float = 0) -> None:
    """One entry of the access log, which is written whatever the log's level."""
    fields = {"call": call, "outcome": outcome, "team": team, "ms": round(1000 * seconds, 1)}
    extra = {"request_id": request_id, "fields": fields}
    _ACCESS.info("%s %s %.1f ms team=%s", call, outcome, fields["ms"], team or "-", extra=extra)


def start_logging(process: str, log_format: str, log_level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(process, log_format == "json"))
    handler.addFilter(_is_wanted)
    logging.basicConfig(level=log_level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    _ACCESS.setLevel(logging.INFO)
    # It would quote each caller's malformed tracestate.
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
    for package in ("opserve_server", "opserve_proxy", "opserve_common"):
        hear_from(package)
