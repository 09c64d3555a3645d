"""Renders a chat template as transformers does, without the seconds that importing it takes."""

import json
import re
from collections.abc import Mapping
from datetime import date
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from indexed.errors import TokenizerError
from indexed.text.chat.messages import Message
from indexed.text.inputs.records import BadRecord

# Unicode reserves these two for a program's own use.
OPEN, CLOSE = "\ufdd0", "\ufdd1"
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class Template:
    """With `has_markers`, rendered text has OPEN and CLOSE around what the template marks as generated."""

    def __init__(self, source: str, named_tokens: Mapping[str, Any], today: date) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _tojson
        sandbox.filters["generated"] = lambda text: f"{OPEN}{text}{CLOSE}"
        marked, count = _GENERATION.subn(
            lambda m: m[1] + ("endfilter" if m[2] else "filter generated") + m[3], source
        )
        self.has_markers, self.knows_tool_calls = count > 0, "tool_calls" in source
        try:
            self._template = sandbox.from_string(marked)
        except TemplateError as error:
            raise TokenizerError(f"the chat template is not valid Jinja: {error}") from None
        self._names = {**named_tokens, "tools": None, "documents": None}
        self._names |= {"raise_exception": _refuse, "strftime_now": today.strftime}

    def render(self, messages: list[Message], *, prompt: bool = False) -> str:
        try:
            return self._template.render(self._names, messages=messages, add_generation_prompt=prompt)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRecord(f"the chat template refuses this conversation: {error}") from None
