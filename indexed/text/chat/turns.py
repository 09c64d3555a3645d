"""Finds what the assistant says in a rendered conversation, up to and with its end-of-turn token."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from indexed.errors import TokenizerError
from indexed.text.chat.messages import Conversation, Message
from indexed.text.chat.template import CLOSE, OPEN, Template
from indexed.text.inputs.records import BadRecord

Span = tuple[int, int]

_MARK = re.compile(f"([{OPEN}{CLOSE}])")
_ADVICE = "put {% generation %} ... {% endgeneration %} around the assistant's text in a `chat_template`"


class Rendered(NamedTuple):
    text: str
    spans: list[Span]  # In characters.


def _unmarked(marked: str) -> tuple[str, list[Span] | None]:
    """The text without its marks, and where they were. None if they do not pair up."""
    parts = _MARK.split(marked)
    places, position = [], 0
    for part in parts[:-1:2]:
        places.append(position := position + len(part))
    pair_up = parts[1::2] == [OPEN, CLOSE] * (len(places) // 2)
    return "".join(parts[::2]), list(zip(places[::2], places[1::2], strict=True)) if pair_up else None


class TurnFinder:
    def __init__(self, template: Template, special_strings: Sequence[str]) -> None:
        self._template = template
        special = "|".join(map(re.escape, sorted(special_strings, key=len, reverse=True))) or "(?!)"
        said = "The answer"
        trial = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": said}]
        try:
            _, found, tail = _unmarked(template.render(trial))[0].rpartition(said)
        except BadRecord as error:
            raise TokenizerError(f"the chat template fails on a plain question and answer: {error}") from None
        if not found:
            raise TokenizerError("the chat template does not write what the assistant says")
        first_special = re.search(special, tail)
        self._ending = tail[: first_special.end()] if first_special else tail.rstrip()
        if not self._ending and not template.has_markers:
            raise TokenizerError(
                f"the chat template writes nothing that ends the assistant's turn: add it, or {_ADVICE}"
            )
        # Some templates end the last turn with another token than the earlier ones.
        self._turn_end = re.compile(rf"\s*?(?:{re.escape(self._ending.lstrip())}|{special})")
        self._specials = tuple(special_strings)

    def __call__(self, conversation: Conversation) -> Rendered:
        messages, trained = conversation
        if any(OPEN in (said := str(message.get("content"))) or CLOSE in said for message in messages):
            raise BadRecord("a message holds U+FDD0 or U+FDD1, which are not characters")
        if not self._template.knows_tool_calls:
            for number in trained:
                if (
                    messages[number].get("tool_calls")
                    and not str(messages[number].get("content", "")).strip()
                ):
                    raise BadRecord(
                        f"message {number + 1} is a tool call, which the chat template leaves out"
                    )
        text, marked = _unmarked(self._template.render(messages))
        if not self._template.has_markers:
            spans = self._by_marking(conversation, text)
            return Rendered(text, spans or [self._one_turn(messages, text, number) for number in trained])
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        if not marked or (len(trained) < len(turns) != len(marked)):
            raise BadRecord("the template's generation markers do not tell which text to train on")
        if len(trained) < len(turns):
            marked = [marked[turns.index(number)] for number in trained]
        return Rendered(text, [(start, self._with_ending(text, start, end)) for start, end in marked])

    def _with_ending(self, text: str, start: int, end: int) -> int:
        """Markers often leave the end-of-turn token out."""
        said, ending = text[start:end].rstrip(), self._turn_end.match(text, end)
        if not ending or said.endswith(self._ending.lstrip()):
            return end
        # After a special token of the turn's own, such as the end of a tool call, the next may start a turn.
        return end if said.endswith(self._specials) and ending[0] != self._ending else ending.end()

    def _one_turn(self, messages: list[Message], text: str, number: int) -> Span:
        spans = self._by_marking(Conversation(messages, [number]), text)
        return spans[0] if spans else self._by_prompt(messages, text, number)

    def _by_marking(self, conversation: Conversation, text: str) -> list[Span] | None:
        """Render again with marks in the messages. That settles it if the marks change nothing else."""
        messages, leads = list(conversation.messages), []
        for number in conversation.trained:
            if (message := messages[number]).get("tool_calls") or "thinking" in message:
                return None
            # Inside the white space, which a template may trim.
            content, core = message["content"], message["content"].strip()
            leads.append(content[: len(content) - len(content.lstrip())])
            trail = content[len(leads[-1]) + len(core) :]
            messages[number] = {**message, "content": f"{leads[-1]}{OPEN}{core}{CLOSE}{trail}"}
        plain, places = _unmarked(self._template.render(messages))
        if plain != text or places is None or len(places) != len(leads):
            return None
        spans = []
        for (start, end), lead in zip(places, leads, strict=True):
            if not (ending := self._turn_end.match(text, end)):
                return None
            spans.append((start - len(lead) * text.endswith(lead, 0, start), ending.end()))
        return spans

    def _by_prompt(self, messages: list[Message], text: str, number: int) -> Span:
        """For a turn that the template rewrites: it starts where the prompt for it ends."""
        prompt = self._template.render(messages[:number], prompt=True)
        through, start = self._template.render(messages[: number + 1]), len(prompt)
        last = through.rfind(self._ending, start)
        if last >= 0 and through.startswith(prompt) and text.startswith(prompt):
            as_last = through[start : last + len(self._ending)]
            if text.startswith(as_last, start):
                return start, start + len(as_last)
            # Templates for reasoning keep it in the last turn alone, in front of what is said.
            end = text.find(self._ending, start)
            if end > start and as_last.endswith(text[start : end + len(self._ending)]):
                return start, end + len(self._ending)
        raise BadRecord(
            f"the chat template rewrites message {number + 1} in a way that hides what "
            f"the assistant said: {_ADVICE}"
        )
