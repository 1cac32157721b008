"""The manual is run, and checked against the code."""

import re

import pytest
import yaml

from llamamem import Config
from llamamem.config import load_config
from llamamem.config.loading import all_keys
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


@pages_with("python")
def test_python_examples_run(page, workplace, monkeypatch, request):
    code = "\n".join(blocks(page, "python"))
    monkeypatch.setenv("OPENAI_API_KEY", "none")  # OpenAI's client needs one for any server.
    for name in ("REDIS_URL", "POSTGRES_URL"):
        if name in code:
            monkeypatch.setenv(name, request.getfixturevalue(name.lower()))
    is_a_suite = re.search(r"^(def test_|class Test)", code, re.MULTILINE)
    pytester = request.getfixturevalue("pytester") if is_a_suite else None
    for folder in ("configs", "scripts"):
        ((pytester.path if pytester else workplace) / folder).symlink_to(ROOT / folder)
    if pytester:
        assert pytester.runpytest_subprocess(pytester.makepyfile(code)).ret == 0
    else:
        exec(compile(code, page.name, "exec"), {"__name__": "__main__"})


@pages_with("yaml")
def test_yaml_examples_load(page, monkeypatch):
    for block in blocks(page, "yaml"):
        for name in re.findall(r"\$\{(\w+)", block):
            monkeypatch.setenv(name, "https://example.com")
        assert load_config(yaml.safe_load(block)) != Config()


def test_every_setting_is_listed_with_its_default():
    rows = re.findall(r"^\| `([a-z_.]+)` \| `(.*?)` \|", read(ROOT / "docs/configuration.md"), re.M)
    defaults = {}
    for key in all_keys():
        value = Config().model_dump(mode="json", by_alias=True)
        for part in key.split("."):
            value = value[part]
        if not (isinstance(value, dict) and value):
            defaults[key] = value
    assert {key: yaml.safe_load(default) for key, default in rows} == defaults


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
