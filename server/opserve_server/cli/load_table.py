"""The `opserve load-table` command."""

from pathlib import Path

import click

from opserve_protos.wording import counted


@click.command("load-table")
@click.argument("rows", type=Path)
@click.argument("table")
@click.option("--keys", type=Path, metavar="FILE", help="A .npy file with each row's key.  [default: 0, 1, 2, ...]")
@click.option("--bits", type=click.Choice([32, 8]), default=32, show_default=True, help="Bits for each value.")
@click.option("--redis", metavar="URL", help="Load into this Redis or Redis cluster, where TABLE is a name.")
def load_table(rows: Path, table: str, keys: Path | None, bits: int, redis: str | None) -> None:
    """Make a TABLE for the kv_lookup op, or replace it, from ROWS: a .npy file of shape [rows, width].

    \b
    Examples:
      opserve load-table rows.npy users.kv --keys ids.npy
      opserve load-table rows.npy users --bits 8 --redis redis://127.0.0.1:6379
    """
    # Imported here, so that the server process never loads the ops.
    from opserve_server.ops.tables.file_table import write_file
    from opserve_server.ops.tables.source import Source

    source = Source(rows, keys, bits)
    if redis:
        # Imported here, since it needs an extra.
        from opserve_server.ops.tables.redis_table import write_to_redis

        write_to_redis(source, redis, table)
    else:
        write_file(source, Path(table))
    click.echo(f"Loaded {counted(source.header.count, 'row')} of {counted(source.header.width, 'value')} into {table}")
