"""Results that are named tuples, as JSON."""

from typing import Any


def as_json(value: Any) -> Any:
    """`json` would write a named tuple as a list."""
    if hasattr(value, "_asdict"):
        return {name: as_json(field) for name, field in value._asdict().items()}
    if isinstance(value, list) and value and hasattr(value[0], "_asdict"):
        return list(map(as_json, value))
    return value
