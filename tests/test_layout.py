import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import torchseterr

ROOT = Path(torchseterr.__file__).parent


def test_imports_between_the_stages_point_one_way():
    needs = {}
    for path in ROOT.rglob("*.py"):
        parts = path.relative_to(ROOT.parent).with_suffix("").parts
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.level:
                module = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                for alias in node.names:
                    needs.setdefault(parts[1], set()).add(f"{module}.{alias.name}".split(".")[1])
    order = list(TopologicalSorter({k: v - {k} for k, v in needs.items()}).static_order())
    stages = ["_screen", "_judge", "_actions", "_intercept", "_api", "_guard"]
    assert sorted(stages, key=order.index) == stages
