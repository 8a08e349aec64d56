"""Hashes the source code of a user's `module:function`, so that a run can detect changes to it."""

import ast
import contextlib
import hashlib
import importlib.util
import itertools
import site
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path

from jaxls.user_code import find_function

# Code that uses one of these may access any definition.
_REFLECTIVE_NAMES = {"globals", "locals", "vars", "eval", "exec", "__name__"}


def compute_source_fingerprints(name: str) -> dict[str, str]:
    """Returns the hash of the user's `module:function`, keyed by its description in errors, or `{}` without source."""
    find_function(name)  # imports its module
    digest = hash_source(name)
    return {f"the source of {name}": digest} if digest else {}


def hash_source(name: str) -> str | None:
    """Returns a hash of the function's module and of the user's modules that it imports, or `None` without source.

    Comments and formatting are ignored. So are the module's definitions that the function does not use, so that a
    second method can be added to the same file. The module must have been imported.
    """
    module_name, _, attribute = name.partition(":")
    root = getattr(sys.modules.get(module_name.removesuffix(".py")), "__spec__", None)
    if root is None or (tree := _parse_module(root)) is None:
        return None
    tree.body = _select_used_statements(tree, attribute, root)
    sources, pending = {root.name: ast.unparse(tree)}, [(root, tree)]
    while pending:
        for module_name in _iterate_imports(*pending.pop()):
            spec = None if module_name in sources else _find_user_module(module_name, root)
            if spec and (tree := _parse_module(spec)):
                sources[module_name] = ast.unparse(tree)
                pending.append((spec, tree))
    return hashlib.sha256(ascii(sorted(sources.items())).encode()).hexdigest()[:16]


def _parse_module(spec: ModuleSpec) -> ast.Module | None:
    path = Path(spec.origin or "")
    with contextlib.suppress(SyntaxError):  # a module that is imported lazily may never have run
        return ast.parse(path.read_bytes(), path) if path.suffix == ".py" and path.is_file() else None
    return None


def _select_used_statements(tree: ast.Module, name: str, spec: ModuleSpec) -> list[ast.stmt]:
    """Returns the definitions that `name` transitively uses, and every statement that may have a side effect."""
    statements = [part for statement in tree.body for part in _split_import(statement) if not _is_main_block(part)]
    statements = statements[ast.get_docstring(tree) is not None :]
    trigger_names = {statement: _list_trigger_names(statement, spec) for statement in statements}
    used_names: set[str] = set()
    new_names = {name}
    while new_names:
        used_names |= new_names
        selected = [statement for statement, names in trigger_names.items() if not names or names & used_names]
        new_names = {
            node.id for statement in selected for node in ast.walk(statement) if isinstance(node, ast.Name)
        } - used_names
    return statements if used_names & _REFLECTIVE_NAMES else selected


def _split_import(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.ImportFrom):
        return [ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names]
    return [ast.Import([alias]) for alias in statement.names] if isinstance(statement, ast.Import) else [statement]


def _list_trigger_names(statement: ast.stmt, spec: ModuleSpec) -> set[str]:
    """Returns the names whose use selects `statement` for hashing, or an empty set if it is always selected."""
    match statement:
        case ast.FunctionDef(decorator_list=[]):
            return {statement.name}
        case ast.ClassDef(decorator_list=[]):  # a base class in this module may register its subclasses
            return {statement.name, *(base.id for base in statement.bases if isinstance(base, ast.Name))}
        case ast.Assign(targets=[ast.Name() as target]) | ast.AnnAssign(target=ast.Name() as target):
            has_call = any(isinstance(node, ast.Call) for node in ast.walk(statement))
            return set() if has_call and not isinstance(statement.value, ast.Lambda) else {target.id}
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]):
            if not any(_find_user_module(name, spec) for name in _iterate_imports(spec, statement)):
                return {alias.asname or alias.name.partition(".")[0]} - {"*"}
    return set()


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _iterate_imports(spec: ModuleSpec, tree: ast.AST) -> Iterator[str]:
    """Yields the candidate names of imported modules and their packages, including imports that have not run."""
    for node in ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):  # a relative import beyond the package
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
                names = [f"{parent}.{alias.name}" for alias in node.names]
        for name in names:
            yield from itertools.accumulate(name.split("."), "{}.{}".format)


def _find_user_module(name: str, root: ModuleSpec) -> ModuleSpec | None:
    """Returns the spec of `name` if it is in the package of `root` or outside all installed libraries."""
    package = name.partition(".")[0]
    try:
        if package != root.name.partition(".")[0]:
            if (
                package == "jaxls"
                or package in sys.stdlib_module_names
                or not (spec := importlib.util.find_spec(package))
            ):
                return None
            location = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
            if any(map(location.is_relative_to, [*site.getsitepackages(), site.getusersitepackages()])):
                return None
        return importlib.util.find_spec(name)
    except Exception:  # `name` is an attribute, or its parent package fails to import
        return None
