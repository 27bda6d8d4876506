"""docs/api.md is the promise. Adding to it is free; a line that has been released may only grow."""

import importlib
import inspect
import re
from dataclasses import fields
from operator import attrgetter

import pytest
import typer

from hpu_runtime.cli import app
from hpu_runtime.core.settings import Settings
from hpu_runtime.engine.warmup import GraphReport, WarmupReport
from tests.support.double import ROOT

PAGE = (ROOT / "docs/api.md").read_text()
SECTIONS = {
    title.strip("`"): re.sub(r"\n +", " ", listing).splitlines()
    for title, listing in re.findall(r"^## ([^\n]+)\n.*?```\w*\n(.*?)```", PAGE, re.M | re.S)
}
MODULES = [title for title in SECTIONS if title.split(".")[0] in ("hpu_runtime", "graphs")]


def declaration(module, name):
    found = attrgetter(name)(importlib.import_module(module))
    if not callable(found) or (inspect.isclass(found) and issubclass(found, Exception)):
        return name
    parameters = inspect.signature(found).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return name + str(inspect.Signature(plain)).replace("=<factory>", "=...")


def commands(command, words):
    options = [
        flag if each.param_type_name == "option" else flag.upper()
        for each in command.params
        for flag in (*each.opts, *each.secondary_opts)
    ]
    if options:
        yield " ".join((*words, *options))
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, (*words, name))


@pytest.mark.parametrize("module", MODULES)
def test_every_listed_name_has_its_listed_signature(module):
    assert SECTIONS[module] == [declaration(module, line.split("(")[0]) for line in SECTIONS[module]]


def test_every_package_that_exports_names_is_listed():
    exporting = (path for path in (ROOT / "hpu_runtime").rglob("*.py") if "\n__all__" in path.read_text())
    names = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in exporting}
    assert {*names, "graphs"} == set(MODULES)


def test_the_settings_are_those_listed():
    assert SECTIONS["Settings"][0].split() == [each.name for each in fields(Settings)]


def test_the_commands_and_flags_are_those_listed():
    assert SECTIONS["Commands"] == list(commands(typer.main.get_command(app), ("hpu-runtime",)))


def test_the_warm_up_report_has_the_listed_fields():
    report, graph = re.search(r"`warmup`'s report has(.*?)each of(.*?)\n\n", PAGE, re.S).groups()
    for text, record in ((report, WarmupReport), (graph, GraphReport)):
        assert set() < set(re.findall(r"`(\w+)`", text)) <= {each.name for each in fields(record)}
