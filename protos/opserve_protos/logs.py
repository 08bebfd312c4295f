"""The log format that every process shares."""

import logging
import sys


class _Formatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__(f"%(asctime)s %(levelname)s {process.replace('%', '%%')}: %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        request_id = getattr(record, "request_id", None)
        return super().formatMessage(record) + (f" request_id={request_id}" if request_id else "")


def start_logging(process: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(process))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("opserve_server", "opserve_proxy"):
        logging.getLogger(package).setLevel(logging.INFO)
