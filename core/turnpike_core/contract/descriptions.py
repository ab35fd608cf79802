"""A field's description is the docstring below it.

Pydantic's `use_attribute_docstrings` would read the source of each model as it is defined, which takes longer than
building the model. Only published schemas and `--help` show descriptions, so here they are read on demand.
"""

import ast
import inspect
import sys
from functools import cache
from itertools import pairwise

from pydantic import BaseModel


def description(model: type[BaseModel], field: str) -> str | None:
    owner = next(base for base in model.__mro__ if field in inspect.get_annotations(base))
    return model.model_fields[field].description or _docstrings(owner.__module__).get((owner.__name__, field))


@cache
def _docstrings(module: str) -> dict[tuple[str, str], str]:
    """By the names of the class and the field."""
    found = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ClassDef):
            for statements in pairwise(node.body):
                match statements:
                    case ast.AnnAssign(target=ast.Name(id=field)), ast.Expr(value=ast.Constant(value=str(text))):
                        found[node.name, field] = inspect.cleandoc(text)
    return found
