"""The examples in the README, the docs, the docstrings and the notebooks run, and say the truth."""

import doctest
import importlib
import re
import shlex

import pytest

import modflow
from modflow.cli.main import main
from modflow.cli.parser import COMMANDS
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [
    p for p in sorted((ROOT / "modflow").rglob("*.py")) if ">>> " in p.read_text("utf-8")
]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: str(path.relative_to(ROOT)))
def test_docstrings(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    results = doctest.testmod(importlib.import_module(name), optionflags=FLAGS)
    assert results.attempted and not results.failed


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "pycon")], ids=lambda p: p.name)
def test_python_examples(page, tmp_path, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.chdir(tmp_path)
    examples = doctest.DocTestParser().get_doctest(
        "\n".join(blocks(page, "pycon")), {}, page.name, None, 0
    )
    assert not doctest.DocTestRunner(optionflags=FLAGS).run(examples).failed


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "console")], ids=lambda p: p.name)
def test_shell_examples(page, tmp_path, monkeypatch, capsys):
    pytest.importorskip("torchvision")
    monkeypatch.chdir(tmp_path)
    for example in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.M)[1:]:
        command, _, expected = example.partition("\n")
        main(shlex.split(command.rpartition("modflow ")[2]))
        out, err = capsys.readouterr()
        assert doctest.OutputChecker().check_output(expected, err + out, FLAGS), err + out


def test_the_readmes_first_command_prints_what_is_shown(capsys):
    pytest.importorskip("torchvision")
    assert main(shlex.split(blocks(PAGES[0], "sh")[0].rpartition("bin/modflow ")[2])) == 0
    shown = blocks(PAGES[0], "pycon")[0].partition(">>> print(graph)\n")[2]
    assert doctest.OutputChecker().check_output(shown, capsys.readouterr().out, FLAGS)


def test_the_readmes_further_jobs_run(resnet18, resnet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"modflow": modflow, "torchvision": pytest.importorskip("torchvision")}
    names.update(model=resnet18, graph=resnet)
    exec(blocks(PAGES[0], "python")[0], names)
    assert names["smaller"].fc.in_features == 256 and (tmp_path / "net.svg").exists()


def test_the_line_for_pandas_gives_a_row_for_each_node(resnet):
    pytest.importorskip("pandas")
    names = {"graph": resnet}
    exec(blocks(ROOT / "docs" / "formats.md", "python")[0], names)
    assert list(names["table"].index) == list(resnet)
    assert names["table"]["macs"].sum() == 1_814_073_344


def test_links_lead_somewhere_and_every_name_is_documented():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)]+)", page.read_text("utf-8")):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, link)
    members = [*vars(modflow.LayerGraph), *vars(modflow.Trace)]
    methods = [name for name in members if not name.startswith("_")]
    for names, page in (([*modflow.__all__, *methods], "api.md"), (COMMANDS, "command.md")):
        text = (ROOT / "docs" / page).read_text("utf-8")
        assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
def test_notebooks(path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, 4)
    if "pretrained" not in path.read_text("utf-8"):  # those need a hub, and are stored as run
        nbclient.NotebookClient(notebook, timeout=240).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert outputs and not any(output.output_type == "error" for output in outputs)
