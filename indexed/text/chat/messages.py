"""Conversations as records hold them, in the form that chat templates take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from indexed.text.inputs.records import BadRecord
from indexed.text.inputs.values import kind_of

Message = dict[str, Any]

_ROLES = {name: name for name in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant"}  # ShareGPT's.
# Templates read a turn's reasoning under different names, so transformers offers it under several.
_REASONING = ("reasoning_content", "thinking", "reasoning")


class Conversation(NamedTuple):
    messages: list[Message]
    trained: list[int]  # Which of them the mask covers.


def _message(given: Any, number: int) -> Message:
    if not isinstance(given, dict):
        raise BadRecord(f"message {number} is {kind_of(given)}, not an object with a role and content")
    # Parquet gives every message every field, with nulls. `apply_chat_template` leaves those out too.
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
        if "value" in message:
            message["content"] = message.pop("value")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise BadRecord(
            f"message {number} has the unknown role {role!r:.40}; the roles are {', '.join(_ROLES)}"
        )
    message["role"] = _ROLES[role]
    if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
        raise BadRecord(f"the content of message {number} is {kind_of(message.get('content'))}, not text")
    if len(message) > 2 and (name := next((key for key in _REASONING if key in message), None)):
        message.setdefault("thinking", message[name])
        message["reasoning_content"] = message[name]
    return message


def _messages(value: Any, role_of_text: str | None) -> list[Message]:
    if isinstance(value, str) and role_of_text:
        return [{"role": role_of_text, "content": value}]
    if not isinstance(value, list):
        raise BadRecord(f"found {kind_of(value)}, not {'text or ' * bool(role_of_text)}a list of messages")
    return [_message(given, number) for number, given in enumerate(value, 1)]


def conversation_of(values: Sequence[Any]) -> Conversation:
    """From a list of messages, or from a prompt and a completion, of which only the second is trained on."""
    prompt = _messages(values[0], "user") if len(values) == 2 else []
    messages = prompt + _messages(values[-1], "assistant" if len(values) == 2 else None)
    trained = [
        number
        for number, message in enumerate(messages)
        if number >= len(prompt) and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not any(
        messages[number].get("tool_calls") or messages[number]["content"].strip() for number in trained
    ):
        raise BadRecord("the assistant says nothing in this conversation, so there is nothing to train on")
    return Conversation(messages, trained)
