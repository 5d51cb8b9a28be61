"""Conversion of plain data to validated config sections, with errors that name the invalid key."""

import contextlib
import functools
import importlib.util
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin, get_type_hints
lazy import difflib

import msgspec


class PolicyError(ValueError):
    """The policy is invalid, or something that it needs (a secret or an extra) is missing.

    Args:
        message: The description of the error, without its location.
        *location: The path to the invalid key, outermost first, such as `"policy.toml", "rules #2", "tools"`.
    """

    def __init__(self, message: str, *location: str) -> None:
        super().__init__(": ".join((*location, message)))
        self.message = message
        self.location = location

    def prefix_location(self, prefix: str) -> PolicyError:
        """Return a copy of this error whose location begins with `prefix`."""
        return PolicyError(self.message, prefix, *self.location)


class UnknownKeyError(PolicyError):
    """A config section has no field named `key`."""

    def __init__(self, message: str, *location: str, key: str = "") -> None:
        super().__init__(message, *location)
        self.key = key

    def prefix_location(self, prefix: str) -> UnknownKeyError:
        return UnknownKeyError(self.message, prefix, *self.location, key=self.key)


@contextlib.contextmanager
def locate_errors(location: str) -> Iterator[None]:
    """Convert any ValueError raised in the block to a PolicyError whose location begins with `location`."""
    try:
        yield
    except PolicyError as error:
        raise error.prefix_location(location) from error.__cause__
    except ValueError as error:
        raise PolicyError(str(error), location) from None


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `word`, or lists all `choices` if none is close."""
    choices = sorted(choices)
    closest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {closest[0]!r}?" if closest else f"Expected one of: {', '.join(choices)}."


def validate_keys(keys: Iterable[str], known_keys: Collection[str]) -> None:
    """Raise UnknownKeyError for the first of `keys` that is not in `known_keys`."""
    for key in keys:
        if key not in known_keys:
            raise UnknownKeyError(f"unknown key {key!r}. {format_suggestion(key, known_keys)}", key=key)


def require_extra(extra: str, module: str) -> None:
    """Raise PolicyError if `module`, which the package extra `extra` provides, is not installed."""
    if importlib.util.find_spec(module) is None:
        hint = (
            f"Reinstall mcpguard with it: pip install '.[{extra}]' in a clone, 'FILE.whl[{extra}]' for a wheel, "
            f"or 'mcpguard-asgi[{extra}] @ git+URL'."
        )
        raise PolicyError(f"this needs the {extra!r} extra. {hint}")


class ConfigSection:
    """An immutable section of the policy, built from a TOML table or from keyword arguments.

    A subclass declares its fields as annotated attributes. In `Annotated[type, parse]`, the function `parse`
    validates and converts the raw value. `validate_fields` checks constraints between fields.
    """

    def __init__(self, /, **settings: Any) -> None:
        field_types = self.get_field_types()
        validate_keys(settings, field_types)
        for key, field_type in field_types.items():
            if key in settings:
                self.__dict__[key] = _convert_value(settings[key], field_type, key)
            elif not hasattr(type(self), key):
                raise PolicyError(f"the key {key!r} is required")
        self.validate_fields()

    def validate_fields(self) -> None:
        """Raise PolicyError if the fields are inconsistent with each other."""

    @classmethod
    @functools.cache
    def get_field_types(cls) -> dict[str, Any]:
        """Return the annotation of each field, by key."""
        return get_type_hints(cls, include_extras=True)

    def get_explicit_fields(self) -> dict[str, Any]:
        """Return the fields that were set explicitly, omitting those left at their defaults."""
        return {key: self.__dict__[key] for key in self.get_field_types() if key in self.__dict__}

    def replace(self, **settings: Any) -> Self:
        """Return a validated copy with some keys replaced. `copy.replace` is equivalent.

        Args:
            **settings: The keys to replace, in the form that the constructor accepts.

        Returns:
            The copy. This object is unchanged.

        Raises:
            PolicyError: A key is unknown, or the resulting settings are invalid.
        """
        return type(self)(**self.get_explicit_fields() | settings)

    __replace__ = replace

    def __setattr__(self, key: str, value: object) -> None:
        raise AttributeError(f"cannot set {key!r}: {type(self).__name__} is immutable; use replace({key}=...)")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.get_explicit_fields() == other.get_explicit_fields()

    def __repr__(self) -> str:
        fields = ", ".join(f"{key}={value!r}" for key, value in self.get_explicit_fields().items())
        return f"{type(self).__name__}({fields})"


def _convert_value(value: Any, field_type: Any, location: str) -> Any:
    origin, type_arguments = get_origin(field_type), get_args(field_type)
    if origin is Union and len(type_arguments) == 2 and type(None) in type_arguments:
        return None if value is None else _convert_value(value, type_arguments[0], location)
    if origin is tuple:
        return _convert_list(value, type_arguments[0], location)
    with locate_errors(location):
        if origin is Annotated:
            parse_value = type_arguments[1]
            return parse_value(value)
        if origin is Mapping:
            key_type, value_type = type_arguments
            return frozendict(
                (_convert_value(key, key_type, repr(key)), _convert_value(item, value_type, repr(key)))
                for key, item in _require_mapping(value).items()
            )
        if is_section_type(field_type):
            return value if isinstance(value, field_type) else field_type(**_require_mapping(value))
        if origin is Literal and value not in type_arguments:
            raise ValueError(f"invalid value {value!r}. {format_suggestion(str(value), type_arguments)}")
        return msgspec.convert(value, field_type)


def _convert_list(value: Any, item_type: Any, location: str) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple | set | frozenset):
        syntax = f"[[{location}]], with double brackets" if is_section_type(item_type) else f"{location} = [...]"
        raise PolicyError(f"expected a list, got {type(value).__name__}; write {syntax}", location)
    return tuple(_convert_value(item, item_type, f"{location} #{number}") for number, item in enumerate(value, 1))


def is_section_type(field_type: Any) -> bool:
    """Return whether the annotation `field_type` is a config section."""
    return isinstance(field_type, type) and issubclass(field_type, ConfigSection)


def _require_mapping(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a table, got {type(value).__name__}")
    return value
