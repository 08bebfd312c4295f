"""Runs the code in the README and the docs."""

import os
import re
import subprocess

from tests.support.servers import ROOT


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def run_block(interpreter, block, server):
    """What `block` prints. Only the default addresses change, to those of `server`."""
    block = block.replace("127.0.0.1:9292", server.http).replace("127.0.0.1:9293", server.grpc)
    return subprocess.check_output([*interpreter, block], text=True, env=os.environ | {"no_proxy": "*"})
