"""Turns a conversation into documents in which each answer follows exactly its served prompt."""

import copy
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from .encoders import HuggingFace
from .faults import InputError
from .records import REASONING, Conversation, Message
from .template import ADVICE, Template

TEXTS = ["content", *REASONING, "reasoning_details", "function_call", "function_calls", "refusal"]
# A template may cut a text at a tag such as </think> or [THINK], and write the tag anew.
TAG = re.compile(r"([<\[][/|]*\w+[/|]*[>\]])")
THOUGHT_TAG = re.compile(r"(?i)[<\[◁][^<\[◁]*(think|thought)[^<\[◁]*[>\]▷](?=\s*\Z)")


def functions(messages: list[Message]) -> list[dict[str, Any]]:
    return [call["function"] for message in messages for call in message.get("tool_calls", [])]


def has_object(message: Message) -> bool:
    return isinstance(message.get("content"), dict | list)


def spellings(conversation: Conversation) -> Iterator[Conversation]:
    """Templates want a call's arguments and a tool's result as an object or as a string. They also
    differ on a call's empty content, and on the name for reasoning."""
    given = conversation.messages
    calls, results = bool(functions(given)), any(map(has_object, given))
    reasons = any(message.get(key) for message in given for key in REASONING)
    choices: list[list[Any]] = [
        [None, *REASONING] if reasons else [None],
        [False, True] if results else [False],
        [False, True] if calls else [False],
        [{}, {"content": ""}, {"content": None}] if calls else [{}],
    ]
    for name, result_as_string, call_as_string, empty in itertools.product(*choices):
        messages = copy.deepcopy(given)
        for function in functions(messages):
            if call_as_string and not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        for message in messages:
            if result_as_string and has_object(message):
                message["content"] = json.dumps(message["content"], ensure_ascii=False)
            if "tool_calls" in message and not message.get("content"):
                message |= empty
            keys = [*filter(message.get, REASONING)]
            if name and len(keys) == 1:
                message[name] = message.pop(keys[0])
        yield conversation._replace(messages=messages)


def check_thought(prompt: str, answer: str, end_of_thought: str) -> None:
    """With thinking off, a prompt ends as a thought does. Reasoning may also be in a content, so a
    tag such as </think> counts even where the template writes no reasoning of its own."""
    tag = THOUGHT_TAG.search(prompt[-200:])
    for end in filter(None, [end_of_thought, tag[0] if tag else ""]):
        thought, found, _ = answer.partition(end)
        if found and thought.strip() and prompt.rstrip().endswith(end):
            raise InputError(
                f"an answer has reasoning, but its prompt has closed the thought with {end}; "
                "remove the reasoning, or turn thinking on in the record's chat_template_kwargs"
            )


def marked(value: Any, what: str, marks: dict[str, str]) -> Any:
    """Puts new marks around each stretch of text, and records in `marks` what they belong to."""
    if isinstance(value, dict):
        return {key: marked(item, what, marks) for key, item in value.items()}
    if isinstance(value, list):
        return [marked(item, what, marks) for item in value]
    parts = TAG.split(str(value))
    for i in range(0, len(parts), 2):
        if parts[i].strip():
            first, last = (f"80718{len(marks) + n}81708" for n in (0, 1))
            parts[i], marks[first], marks[last] = first + parts[i] + last, what, what
    return "".join(parts)


class Chat:
    def __init__(self, encoder: HuggingFace) -> None:
        self.encoder, self.template = encoder, Template(encoder.library)
        self.serves_doc_token = encoder.encode([self.template.sample])[0][0] == encoder.doc_token

    def lost(self, conversation: Conversation) -> list[str]:
        """Renders a copy with marks in it, which shows each part that the template leaves out."""
        marks: dict[str, str] = {}
        conversation = copy.deepcopy(conversation)
        for number, message in enumerate(conversation.messages, 1):
            for key in filter(message.get, TEXTS):
                message[key] = marked(message[key], f"the {key} of message {number}", marks)
            for function in functions([message]):
                function |= marked(function, f"a tool call of message {number}", marks)
        calls = [f["arguments"] for f in functions(conversation.messages)]
        results = [message["content"] for message in filter(has_object, conversation.messages)]
        for text in map("".join, self.template.exchanges(conversation)):
            for what, values in (("a tool call's arguments", calls), ("a tool's result", results)):
                if any(isinstance(x, dict | list) and x and repr(x) in text for x in values):
                    return [f"the JSON of {what}"]  # it wrote that as Python does
            for mark in re.findall(r"80718\d+?81708", text):
                marks.pop(mark, None)
        return [*marks.values()]

    def whole(self, conversation: Conversation) -> Conversation:
        """The first spelling of which the template writes every part."""
        fault, last = None, conversation.messages[-1]
        for candidate in spellings(conversation):
            try:
                if not (lost := self.lost(candidate)):
                    return candidate
                if fault is None or candidate.messages[-1].keys() >= last.keys():
                    fault = f"the chat template leaves out {lost[0]}; {ADVICE}"
            except InputError as error:
                fault = fault or str(error)
        raise InputError(fault)

    def encode(self, conversation: Conversation) -> list[list[int]]:
        """Each document starts with the document token, and has ~id for what is no target."""
        documents: list[list[int]] = []
        seen, doc_token = [-1], self.encoder.doc_token  # seen: the last document
        for prompt, answer in self.template.exchanges(self.whole(conversation)):
            check_thought(prompt, answer, self.template.end_of_thought)
            (served,) = self.encoder.encode([prompt])
            written = self.encoder.encode_answer(prompt, answer)
            if served[: len(seen)] != seen:
                if not answer and conversation.answers[-1] + 1 == len(conversation.messages):
                    break  # every message is in a document already
                documents.append([] if self.serves_doc_token else [~doc_token])
                seen = []
            documents[-1] += [~token for token in served[len(seen) :]] + written
            seen = served + written
        if any(d[0] != ~doc_token or {doc_token, ~doc_token} & {*d[1:]} for d in documents):
            raise InputError(f"the conversation {self.encoder.stray_doc_token()}")
        return documents
