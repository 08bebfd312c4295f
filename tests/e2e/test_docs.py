"""The docs say what the product does."""

import json
import re
import sys

import pytest

from opserve_protos.errors import ServingError
from opserve_server.base.config.parsing import fields_of
from opserve_server.base.config.schema import ModelConfig, ProxySettings, ServerSettings
from tests.support.docs import code_blocks, run_block
from tests.support.servers import ROOT


def test_the_examples_for_http_and_the_client_run(serve):
    server = serve("--model", "builtin:example")
    curl, reply = code_blocks("docs/http.md", "sh")[0], code_blocks("docs/http.md", "json")[0]
    assert json.loads(run_block(["sh", "-c"], curl, server)) == json.loads(reply)
    blocks = code_blocks("docs/client.md", "python")
    assert [run_block([sys.executable, "-c"], block, server) for block in blocks] == ["['setosa']\n", "100\n"]


def test_the_op_in_the_docs_is_the_example_and_works(serve):
    folder = ROOT / "examples/custom_op"
    assert code_blocks("docs/writing-ops.md", "python")[0] == (folder / "my_ops.py").read_text()
    assert (folder / "config.yaml").read_text() in code_blocks("docs/writing-ops.md", "yaml")
    server = serve("--config", folder / "config.yaml")
    assert server.predict("iris", {"measurements": [51, 35, 14, 2]}, "species").result == {"species": ["setosa"]}


@pytest.mark.parametrize("schema", [ServerSettings, ProxySettings, ModelConfig])
def test_every_setting_is_documented(schema):
    page = (ROOT / "docs/configuration.md").read_text()
    assert [
        key for key in fields_of(schema).keys() - {"base_dir", "repositories", "name"} if f"`{key}`" not in page
    ] == []


def test_the_documented_error_table_is_the_real_one():
    page = (ROOT / "docs/http.md").read_text()
    for kind in ServingError.__subclasses__():
        assert f"| {kind.http_status} | `{kind.code}` | {kind.grpc_status} |" in page


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """The ids that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_and_anchor_resolves():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(page))]
    assert links
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_files_that_the_architecture_names_exist():
    sources = [
        str(path)
        for top in ("protos", "common", "client", "web_proxy", "server")
        for path in (ROOT / top).rglob("*.py")
    ]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 15
    assert [name for name in named if not any(source.endswith(f"/{name}") for source in sources)] == []
