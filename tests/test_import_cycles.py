"""import-linter orders the packages. This checks single modules, with late and type-only imports."""

from graphlib import CycleError, TopologicalSorter

import grimp


def find_cycle(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_no_modules_import_each_other():
    assert find_cycle(grimp.build_graph("space", cache_dir=None)) is None


def test_a_cycle_through_late_and_type_only_imports_is_found(tmp_path, monkeypatch):
    (package := tmp_path / "cyclic").mkdir()
    (package / "__init__.py").touch()
    (package / "a.py").write_text("def late():\n    from cyclic import b\n")
    (package / "b.py").write_text(
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import cyclic.a\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert "cyclic.a imports cyclic.b" in find_cycle(grimp.build_graph("cyclic", cache_dir=None))
