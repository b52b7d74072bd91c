"""How the source files may depend on each other."""

import ast

import networkx as nx

from tests.helpers import ROOT

# Each may import from those before it.
ORDER = """errors saved wording undo options channels record views analysis render formats graph
    tracing editing porting positions traced api __init__ cli __main__"""


def imports(package):
    """Which file imports which, inside functions and under TYPE_CHECKING too."""
    files = {}
    for path in package.rglob("*.py"):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        files[name.removesuffix(".__init__")] = path
    graph = nx.DiGraph()
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                graph.add_edges_from((name, a.name) for a in node.names if a.name in files)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                for alias in node.names if node.module in files else ():
                    inner = f"{node.module}.{alias.name}"
                    graph.add_edge(name, inner if inner in files else node.module)
    return graph


def cycles(graph):
    return [files for files in nx.strongly_connected_components(graph) if len(files) > 1]


def test_no_files_import_each_other():
    assert cycles(imports(ROOT / "modflow")) == []


def test_a_cycle_under_type_checking_would_be_found(tmp_path):
    (package := tmp_path / "pack").mkdir()
    (package / "__init__.py").write_text("")
    (package / "a.py").write_text("from pack import b")
    (package / "b.py").write_text("if TYPE_CHECKING:\n    from pack.a import A")
    assert cycles(imports(package)) == [{"pack.a", "pack.b"}]


def test_imports_between_packages_point_one_way():
    rank = {name: position for position, name in enumerate(ORDER.split())}
    for edge in imports(ROOT / "modflow").edges:
        own, other = (rank[f"{name}.__init__".split(".")[1]] for name in edge)
        assert other <= own, edge
