"""A Griffe extension that adds the constructor that msgspec generates for a `Struct` to the API reference."""

from typing import Any

import griffe


class StructConstructorExtension(griffe.Extension):
    """Give each `msgspec.Struct` that documents `Args` an `__init__` with one parameter for each field."""

    def on_class_members(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        if "msgspec.Struct" not in map(str, cls.bases) or not cls.docstring or "Args:" not in cls.docstring.value:
            return
        is_keyword_only = str(cls.keywords.get("kw_only")) == "True"
        kind = griffe.ParameterKind.keyword_only if is_keyword_only else griffe.ParameterKind.positional_or_keyword
        fields = [
            griffe.Parameter(name, annotation=member.annotation, kind=kind, default=member.value)
            for name, member in cls.members.items()
            if isinstance(member, griffe.Attribute) and member.annotation and "property" not in member.labels
        ]
        instance = griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)
        cls.set_member(
            "__init__", griffe.Function("__init__", parameters=griffe.Parameters(instance, *fields), lineno=cls.lineno)
        )
