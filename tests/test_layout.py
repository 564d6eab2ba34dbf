import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import torchseterr

ROOT = Path(torchseterr.__file__).parent
SOURCES = {path: path.read_text() for path in ROOT.rglob("*.py")}


def imports():
    """Those inside functions too, as pairs of dotted names without the package's own."""
    for path, source in SOURCES.items():
        parts = path.relative_to(ROOT.parent).with_suffix("").parts
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.level:
                module = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                for alias in node.names:
                    names = f"{module}.{alias.name}".split(".")[1:]
                    is_module = ROOT.joinpath(*names).with_suffix(".py").exists()
                    yield parts[1:], tuple(names if is_module else names[:-1] or ["__init__"])


def in_order(pairs):
    """Raises if they form a circle."""
    needs = {}
    for importer, imported in pairs:
        needs.setdefault(importer, set()).update({imported} - {importer})
    return list(TopologicalSorter(needs).static_order())


def test_no_files_import_each_other_in_a_circle():
    assert len(in_order(imports())) > 50


def test_imports_between_the_folders_point_one_way():
    order = in_order((importer[0], imported[0]) for importer, imported in imports())
    layers = "_ops _core _forward _backward _replay _install _api _record".split()
    assert sorted(layers, key=order.index) == layers


def test_only_one_file_names_the_private_parts_of_torch():
    private = re.compile(r"\btorch(\.[a-z]\w*)*\._[a-zA-Z]|forward_ad\._[a-z]")
    found = {path.name for path, source in SOURCES.items() if private.search(source)}
    assert found == {"_torch_private.py"}


def test_the_manual_lists_every_patch():
    from torchseterr._install.lifetime import PATCHES

    with torchseterr.errstate(all="raise"):
        names = {
            patch.name
            for patch in PATCHES.table
            if "optim." not in getattr(patch.owner, "__name__", "")
        }
    manual = (ROOT.parent / "docs" / "architecture.md").read_text()
    assert len(names) > 10
    assert [name for name in names if name not in manual] == []
