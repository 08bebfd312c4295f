"""The log that every process shares: one line for each event, as text or as JSON."""

import datetime
import json
import logging
import re
import sys

_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029]")


class _Formatter(logging.Formatter):
    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process, self._as_json = process, as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname, record.getMessage()
        extra = {"request_id": request_id} if (request_id := getattr(record, "request_id", "")) else {}
        if record.exc_info:
            extra["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps({"time": time, "level": level, "process": self._process, "message": message, **extra})
        line = f"{time} {level} {self._process}: {message}" + "".join(f" {key}={text}" for key, text in extra.items())
        return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], line)


def start_logging(process: str, log_format: str, log_level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(process, log_format == "json"))
    level = logging.getLevelNamesMapping()[log_level.upper()]
    # Other libraries are heard from only when something is wrong.
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("opserve_server", "opserve_proxy"):
        logging.getLogger(package).setLevel(level)
