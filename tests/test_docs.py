"""The manual stays true: its Python runs, its links lead somewhere, and it names everything.

A page's `python` blocks run in order, on two ranks, after PRELUDE, in a namespace of their own. A
block that is fenced as `python fragment` is only parsed.
"""

import ast
import re
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from ranks import ROOT, run_script

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
RUN_ELSEWHERE = {"engine.md"}  # in tests/engine, without PyTorch
PRELUDE = """
import torch
from torch import nn

import bytesched
from bytesched.torch import ScheduledOptimizer

model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
optimizer = torch.optim.AdamW(model.parameters())
loss_fn = nn.CrossEntropyLoss()
dataset = torch.utils.data.TensorDataset(torch.randn(32, 8), torch.randint(4, (32,)))
loader = torch.utils.data.DataLoader(dataset, batch_size=8)
x, y = next(iter(loader))
"""


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks(page, info):
    """The page's code blocks, each padded so that its line numbers are the page's."""
    fences = (token for token in tokens(page) if token.type == "fence" and token.info == info)
    return ["\n" * (fence.map[0] + 1) + fence.content for fence in fences]


def anchors(page):
    parsed = tokens(page)
    titles = (parsed[k + 1].content for k, t in enumerate(parsed) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def test_snippets_run(tmp_path):
    lines = []
    for page in PAGES:
        if page.name not in RUN_ELSEWHERE and (codes := blocks(page, "python")):
            lines += [f"exec({PRELUDE!r}, names := {{}})"]
            lines += [f"exec(compile({code!r}, {str(page)!r}, 'exec'), names)" for code in codes]
    assert lines
    done = run_script("\n".join(lines), 2, cwd=tmp_path, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


@each_page([page for page in PAGES if blocks(page, "python fragment")])
def test_fragments_parse(page):
    for code in blocks(page, "python fragment"):
        ast.parse(code, page)


@each_page(PAGES)
def test_relative_links_lead_somewhere(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    for target in filter(None, (t.attrGet("href") or t.attrGet("src") for t in inline)):
        url = urlsplit(unquote(target))
        if not url.scheme:
            path = page.parent / url.path if url.path else page
            assert path.exists(), target
            assert not url.fragment or url.fragment in anchors(path), target


def test_the_reference_names_everything_public():
    listing = """
from bytesched import cli, settings
methods = [name for name in vars(ScheduledOptimizer) if not name.startswith("_")]
keys = ScheduledOptimizer(optimizer, model).stats()
print(*bytesched.__all__, *settings.FIELDS, *cli.COMMANDS, *methods, *keys)
"""
    done = run_script(PRELUDE + listing, None)
    assert done.returncode == 0, done.stderr
    quoted = " ".join(re.findall("`(.+?)`", (ROOT / "docs/reference.md").read_text()))
    assert not set(done.stdout.split()) - set(re.findall(r"\w+", quoted))
