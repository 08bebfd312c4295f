"""Reads the files that `opserve predict` takes, a row at a time."""

from opserve_server.cli.rows.columns import Columns
from opserve_server.cli.rows.csv_file import csv_rows
from opserve_server.cli.rows.json_lines import json_rows
from opserve_server.cli.rows.lines import Lines, Row

READERS = {"jsonl": json_rows, "csv": csv_rows}

__all__ = ["READERS", "Columns", "Lines", "Row"]
