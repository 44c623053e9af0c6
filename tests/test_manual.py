"""The help pages and the manual of the nodes, against the product."""

import ast
import re

import pytest
from support import needs_host

from testbed import ROOT

needs_host()

from comfy_w6a8.nodes.extension import NODES

SCHEMAS = {schema.node_id: schema for schema in (node.define_schema() for node in NODES)}


def page(path):
    return (ROOT / path).read_text(encoding="utf-8")


@pytest.mark.parametrize("node_id", SCHEMAS)
def test_a_help_page_has_no_table_and_names_each_input(node_id):
    """The side panel is too narrow for a table."""
    text = page(f"web/docs/{node_id}.md")
    assert not re.search(r"^\s*\||<table", text, re.MULTILINE)
    assert not [entry.id for entry in SCHEMAS[node_id].inputs if f"`{entry.id}`" not in text]


def test_the_manual_links_to_the_help_of_each_node_and_to_no_other():
    linked = re.findall(r"^\| \[.*?\]\(\.\./web/docs/(\w+)\.md\)", page("docs/nodes.md"), re.MULTILINE)
    assert sorted(linked) == sorted(SCHEMAS) == sorted(path.stem for path in (ROOT / "web" / "docs").iterdir())


def test_each_message_that_troubleshooting_quotes_is_in_the_product():
    sources = (path for floor in ("kernels", "ops", "nodes") for path in (ROOT / floor).rglob("*.py"))
    constants = (node for path in sources for node in ast.walk(ast.parse(path.read_bytes())))
    said = "\n".join(str(node.value) for node in constants if isinstance(node, ast.Constant))

    seen = re.findall(r"^\| ([^|]+) \|", page("docs/troubleshooting.md"), re.MULTILINE)
    quoted = [part for cell in seen for quote in re.findall(r'"(.+?)"', cell) for part in quote.split("…")]
    assert len(quoted) > 10
    assert not [part for part in quoted if part.strip() not in said]
