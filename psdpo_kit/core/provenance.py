"""Identify what produced a stored result: values and files by content, and scripts by syntax.

Kit code is not hashed. A kit module whose behaviour reaches a stored result has a version constant,
which a golden test enforces.
"""

import ast
import functools
import hashlib
import importlib.util
import inspect
import itertools
import json
import os
import symtable
import textwrap
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from psdpo_kit.core import console, distributed
from psdpo_kit.core.errors import format_option, raise_if_errors, require

UNNAMED_STATEMENTS = "the imports and other statements"
PROJECT_PACKAGES = "psdpo_kit", "fast", "miniwan", "psdpo_min", "pce_min", "eval_min", "__main__"


def hash_values(*parts: object) -> str:
    return hash_bytes(json.dumps(parts, sort_keys=True, default=str).encode())


def derive_seed(*parts: object) -> int:
    """Return a seed that is a pure function of the arguments. Renaming a string changes it."""
    return int(hash_values(*parts)[:15], 16)


def hash_bytes(content: bytes) -> str:
    """Return the hash of a file with this content."""
    return hashlib.sha256(content).hexdigest()[:32]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def hash_files(
    paths: Iterable[Path], hash_function: Callable[[Path], str] = hash_file
) -> dict[Path, str | None]:
    """Hash many files on all cores. A missing file maps to None."""

    def hash_batch(batch: Sequence[Path]) -> list[str | None]:
        return [hash_function(path) if os.path.isfile(path) else None for path in batch]

    unique_paths = list(dict.fromkeys(paths))
    batches = itertools.batched(unique_paths, 256)
    digests = distributed.prefetch_map(hash_batch, batches, distributed.get_worker_count())
    return dict(zip(unique_paths, itertools.chain.from_iterable(digests), strict=True))


def describe_differences(
    stored: Mapping[str, object], current: Mapping[str, object], ignored: Collection[str] = ()
) -> list[str]:
    """Describe each `current` setting whose value differs from, or is absent from, `stored`."""

    def describe(name: str, value: object) -> str:
        option = format_option(name.removesuffix("_digest"))
        if name not in stored:
            return f"{option} was not recorded"
        if not name.endswith("_digest"):
            return f"{option} was {stored[name]!r} and is now {value!r}"
        if stored[name] and value:
            return f"{option} has different contents"
        change = "given and is now omitted" if stored[name] else "omitted and is now given"
        return f"{option} was {change}"

    return [
        describe(name, value)
        for name, value in json.loads(json.dumps(current, default=str)).items()
        if name not in ignored and (name not in stored or stored[name] != value)
    ]


def check_same_settings(
    directory: Path,
    stored: Mapping[str, object],
    current: Mapping[str, object],
    ignored: Collection[str] = (),
) -> None:
    """Refuse to resume the work in `directory` if any but the `ignored` settings have changed."""
    heading = f"{directory} was started with other settings. Restore them, or choose a new --out"
    raise_if_errors(describe_differences(stored, current, ignored), heading)


def parse_source(text: str) -> ast.Module:
    """Parse Python source and drop its docstrings. Parsing has already dropped the comments."""

    class DocstringRemover(ast.NodeTransformer):
        def visit_Expr(self, node: ast.Expr) -> ast.AST:
            return ast.Pass() if isinstance(node.value, ast.Constant) else node

    tree: ast.Module = DocstringRemover().visit(ast.parse(text))
    return tree


def serialize_syntax(node: object) -> object:
    """Convert a syntax tree to JSON values that are the same on Python 3.12 to 3.15.

    The output of ast.dump and ast.unparse is not: releases add fields, which are empty unless new
    syntax is used, and differ in their quotes and in the empty parts of f-strings.
    """
    match node:
        case ast.Constant(value):
            return ascii(value)
        case ast.JoinedStr(parts):
            return [serialize_syntax(part) for part in parts if getattr(part, "value", None) != ""]
        case ast.AST():
            fields = {name: serialize_syntax(value) for name, value in ast.iter_fields(node)}
            return {type(node).__name__: {name: value for name, value in fields.items() if value}}
        case list():
            return [serialize_syntax(item) for item in node if not isinstance(item, ast.Pass)]
    return node


def hash_source(text: str) -> str:
    """Return a hash of Python source that ignores its comments, docstrings and layout."""
    return hash_values(serialize_syntax(parse_source(text)))


def hash_source_file(path: Path) -> str:
    return hash_source(path.read_text("utf-8-sig"))


def hash_object(value: object) -> str:
    """Return a hash of a function's or a class's source, with the constants that it closes over."""
    try:
        # The code object is read, because a wrapper can carry the name of what it wraps.
        text = inspect.getsource(getattr(value, "__code__", value))  # type: ignore[arg-type]
        cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
        constants = [cell for cell in cells if isinstance(cell, int | float | str | tuple)]
        defaults = getattr(value, "__defaults__", None)
        return hash_values(hash_source(textwrap.dedent(text)), repr(constants), repr(defaults))
    except (TypeError, OSError, SyntaxError):
        return hash_values(repr(value))  # A repr with an address differs in every process.


class Script:
    """A script's source as it was imported, and its top-level names as they are bound now.

    The file is read at once, because its user may edit it again while a long job is running.
    """

    def __init__(self, namespace: dict[str, object]) -> None:
        require("__file__" in namespace, "import the script from its file, and do not paste it.")
        self.namespace = namespace
        self.text = Path(str(namespace["__file__"])).read_text("utf-8-sig")
        tree = parse_source(self.text)
        self.statements: dict[str, list[ast.stmt]] = {}
        for node in tree.body:
            target = node.targets[0] if isinstance(node, ast.Assign) else None
            name = getattr(node, "name", None) or getattr(target, "id", UNNAMED_STATEMENTS)
            # An import or an `if` can rebind a function that was defined above it.
            rebound = find_bound_names(node) if name == UNNAMED_STATEMENTS else set()
            for key in name, *(rebound & self.statements.keys()):
                self.statements.setdefault(key, []).append(node)
        self.imported_bindings = self.get_bindings()
        self.user_modules: dict[str, str] = {}
        self.add_user_modules(tree)

    def add_user_modules(self, tree: ast.Module) -> None:
        """Hash the user's modules that this code imports, transitively."""
        for name in find_imported_names(tree):
            key = f"the module {name}"
            if key not in self.user_modules and (path := find_user_module(name)):
                self.user_modules[key] = hash_source_file(path)
                self.add_user_modules(parse_source(path.read_text("utf-8-sig")))

    def get_bindings(self) -> dict[tuple[str, str], object]:
        """Return what the script's names, and the methods of its classes, refer to now."""
        bindings = {}
        for name in self.statements.keys() & self.namespace.keys():
            bindings[name, ""] = value = self.namespace[name]
            members = vars(value).items() if isinstance(value, type) else ()
            bindings |= {(name, key): member for key, member in members if callable(member)}
        return bindings

    def hash_definition(self, name: str, changes: Sequence[object] = ()) -> str:
        return hash_values([serialize_syntax(self.statements[name]), *changes])[:16]

    @functools.cached_property
    def source_hashes(self) -> dict[str, str]:
        return {name: self.hash_definition(name) for name in self.statements}

    def hash_definitions(self) -> dict[str, str]:
        """Return a hash of each top-level name's code, with any reassignment since the import."""
        reassigned = defaultdict(list)
        for (name, member), value in sorted(self.get_bindings().items()):
            if value is not self and value is not self.imported_bindings.get((name, member)):
                reassigned[name].append((member, hash_object(value)))
        hashes = {name: self.hash_definition(name, changes) for name, changes in reassigned.items()}
        return self.source_hashes | hashes | self.user_modules

    def find_dependencies(self, *names: str) -> set[str]:
        """Return these top-level names and all that their code reads, transitively."""
        dependencies: set[str] = set()
        pending = set(names) & self.statements.keys()
        while pending:
            dependencies |= pending
            sources = (ast.unparse(node) for name in pending for node in self.statements[name])
            code = "\n".join(text for text in sources if "__main__" not in text)
            read_names = find_global_reads(symtable.symtable(code, "script", "exec"))
            pending = (read_names & self.statements.keys()) - dependencies
        return dependencies


def find_global_reads(scope: symtable.SymbolTable) -> set[str]:
    names = {x.get_name() for x in scope.get_symbols() if x.is_global() and x.is_referenced()}
    return names.union(*map(find_global_reads, scope.get_children()))


def find_bound_names(statement: ast.AST) -> set[str]:
    """Return the names that a statement defines, imports, assigns, or assigns an attribute of."""
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.alias):
            names.add(getattr(node, "asname", None) or node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names |= {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    return names


def find_imported_names(tree: ast.Module) -> Iterator[str]:
    """Yield every dotted name that may be a module which the code imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def find_user_module(name: str) -> Path | None:
    """Find a module's file without importing it, unless it is a library's or this project's."""
    package, *submodules = name.split(".")
    spec = None if package in PROJECT_PACKAGES else importlib.util.find_spec(package)
    if spec is None:
        return None
    location = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
    if any(location.parent.glob("*.dist-info")):  # pip installed it, wherever that was.
        return None
    stems = [Path(root, *submodules) for root in spec.submodule_search_locations or ()]
    paths = [path for stem in stems for path in (stem / "__init__.py", Path(f"{stem}.py"))]
    paths += [Path(spec.origin)] if spec.origin and not submodules else []
    sources = (path for path in paths if path.suffix == ".py" and path.is_file())
    return next((path for path in sources if not console.is_library_file(str(path))), None)
