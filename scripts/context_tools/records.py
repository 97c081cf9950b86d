"""Finds a record's text, conversation or token ids, in the shapes of published data sets."""

import ast
import contextlib
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple, cast

from .faults import InputError

Message = dict[str, Any]
SHAPES = [{"messages"}, {"conversations"}, {"prompt", "completion"}, {"instruction", "output"}]
# The fields that a conversation is made of, or that look as if it should be.
OTHERS = ["input$", "history", "system", "tool", "function", "context", "chat_template_kwargs"]
REASONING = ["reasoning_content", "reasoning", "thinking", "thought"]
KEYS = re.compile("|".join({*OTHERS, *REASONING}.union(*SHAPES)))
TARGET_MASKS = ["completion_mask", "assistant_masks", "loss_mask"]  # 0 where a token is no target
WRITTEN_TURNS = re.compile(r"""\[\s*\{\s*["'](role|from|content)["']""")
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's
RESULTS = ("tool", "function", "ipython")  # the roles of a tool's result
ANSWERING = r"(?i)\W*(assistant|(chat)?gpt|model|bot|bing|bard|function_call)\W*"
BAD = object()  # stands for a conversation that its data set labels as bad
UNDECODED = re.compile("[\ud800-\udfff]")
NOT_UTF8 = "has invalid bytes, perhaps Latin-1, or half a surrogate pair; give UTF-8"


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]  # the messages that are targets
    options: dict[str, Any]  # what the chat template gets beside the messages
    where: str
    pair: tuple[str, str] | None  # a prompt and completion that can do without a template


class TokenIds(NamedTuple):
    ids: list[int]  # with ~id for what is no target
    where: str


def is_read(name: str) -> bool:
    others = ("label", "input_ids", "labels", "attention_mask", *TARGET_MASKS)
    return name in others or bool(KEYS.match(name))


def unquoted(value: Any) -> Any:
    """Tables often hold JSON as a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def filled(item: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that are null, or NaN, which is pandas' empty cell."""
    return {key: x for key, x in item.items() if x is not None and x == x}


def objects(value: Any, what: str) -> list[dict[str, Any]]:
    parsed = unquoted(value)
    if isinstance(parsed, str):  # pandas saves a cell's list as Python prints it
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            parsed = json.loads(json.dumps(ast.literal_eval(parsed)))
    items = [*map(unquoted, parsed)] if isinstance(parsed, list) else [parsed]
    if not all(isinstance(item, dict) for item in items):
        raise InputError(f"{value!r:.60} cannot be read as {what}, which are JSON objects; mend it")
    return [*map(filled, items)]


def read_content(content: Any, is_result: bool) -> Any:
    """A text, or None for what is none. A tool's result may also be any object or list."""
    if isinstance(content, list) and content:
        parts = [part if isinstance(part := unquoted(x), dict) else {} for x in content]
        texts = [part.get("text") for part in parts if "text" in str(part.get("type") or "text")]
        others = any(part.keys() - {"type", "text"} for part in map(filled, parts))
        if len(texts) == len(parts) and {*map(type, texts)} == {str} and not (is_result and others):
            return "".join(map(str, texts))
    if is_result and not isinstance(content, str | None):
        return content if content and isinstance(content, dict | list) else json.dumps(content)
    if content == []:
        return ""
    return content if isinstance(content, str) else None


def read_message(given: Message) -> Message:
    message = {{"from": "role", "value": "content"}.get(key, key): x for key, x in given.items()}
    if message.get("role") == "function_call":  # ShareGPT has the call as the turn's text
        message = {"role": "assistant", "tool_calls": message.get("content")}
    role = message.get("role")
    role = ROLES.get(role, role) if isinstance(role, str) else None
    if "content" in message:
        message["content"] = read_content(message["content"], role in RESULTS)
    for call in objects(message.pop("tool_calls", None) or [], "tool calls"):
        (function,) = objects(call.get("function", call), "tool calls")
        function["arguments"] = unquoted(function.get("arguments") or {})
        if "function" not in call:
            call = {key: function.pop(key) for key in ("id", "type") if key in function}
        message.setdefault("tool_calls", []).append(call | {"function": function})
    content = message.get("content", "" if "tool_calls" in message else None)
    if role is None or content is None:
        raise InputError(f"the message {given!r:.80} needs a role, and a content that is text")
    if given.get("weight", 1) not in (0, 1):
        raise InputError(f"a message has the weight {given['weight']!r:.20}; give 0 or 1")
    if role != "assistant" and re.fullmatch(ANSWERING, role):
        raise InputError(f'a turn of the role {role!r} would be no target; spell it "assistant"')
    return message | {"role": role}


def turns(value: Any, role: str) -> list[Message]:
    if isinstance(value, str | int | float):  # a table's column of answers may be one of numbers
        return [{"role": role, "content": str(value)}]
    return objects(value, "turns")


def read_conversation(record: dict[str, Any], where: str, notes: set[str]) -> Conversation:
    take = (record := dict(record)).pop
    pair: Any = record.get("prompt"), record.get("completion")
    if all(isinstance(x, str) and WRITTEN_TURNS.match(x) for x in pair):  # as a table's cells
        pair = tuple(objects(x, "turns") for x in pair)
    extras = ["messages", "conversations", "system", "tools", *REASONING]
    is_pair = {*map(type, pair)} <= {str, int, float} and not any(map(record.get, extras))
    has_turns = bool(record.keys() & {"messages", "conversations"})
    if has_turns:
        given = objects(take("messages", None) or take("conversations", []), "messages")
    elif record.keys() >= {"prompt", "completion"}:
        given = [message | {"weight": 0} for message in turns(pair[0], "user")]
        given += turns(pair[1], "assistant")
        del record["prompt"], record["completion"]
    elif record.get("history"):
        raise InputError("Alpaca's fields have a history beside them; write it all as messages")
    else:
        question = "\n\n".join(filter(None, (str(take(k, "")) for k in ("instruction", "input"))))
        given = turns(question, "user") + turns(take("output"), "assistant")
    if given and not has_turns:
        given[-1] |= {key: take(key) for key in REASONING if record.get(key)}
    messages = [*map(read_message, given)]
    system = [read_message({"role": "system", "content": x}) for x in [take("system", "")] if x]
    messages = messages if messages[:1] == system else system + messages
    answers = [i for i, m in enumerate(messages) if m.pop("weight", 1) and m["role"] == "assistant"]
    if not any(answers):  # a message that opens the conversation answers no prompt
        raise InputError('no turn of the role "assistant" answers a prompt, so none is a target')
    (options,) = objects(take("chat_template_kwargs", {}) or {}, "chat_template_kwargs")
    options["tools"] = objects(take("tools", []) or [], "tools") or None
    unused = (key for key in record if KEYS.match(key) and record[key])
    notes.update(f"the field {key!r} beside a conversation is not read" for key in unused)
    joined = (str(pair[0]), str(pair[1])) if is_pair else None
    return Conversation(messages, [i for i in answers if i], options, where, joined)


def read_labelled(record: dict[str, Any], where: str, notes: set[str]) -> object:
    return BAD if record.get("label") is False else read_conversation(record, where, notes)


def read_ids(record: dict[str, Any], field: str, where: str) -> TokenIds:
    ids = unquoted(record[field])
    if not isinstance(ids, list):
        raise InputError(f"{field!r} is no list of token ids; mend it")

    def column(name: str, default: Any) -> list[int]:
        values = unquoted(record.get(name) or default)
        is_list = isinstance(values, list) and {*map(type, values)} <= {int, bool}
        if not is_list or len(values) != len(ids):
            raise InputError(f"{name!r} is no list with a whole number for each token; mend it")
        return cast(list[int], values)

    ids = column(field, ids)
    per_token = isinstance(unquoted(record.get("labels")), list)  # and not a whole record's class
    labels, ones = column("labels", ids) if per_token else ids, [1] * len(ids)
    masks = [column(name, ones) for name in ("attention_mask", *TARGET_MASKS)]
    stored = []
    for token, label, is_input, *marks in zip(ids, labels, *masks, strict=True):
        if not is_input:
            continue
        if token < 0 or label not in (token, -100):
            raise InputError(
                f"it has the id {token} with the label {label}; an id must be 0 or more, and its "
                "label the same id or -100"
            )
        stored.append(token if label == token and all(marks) else ~token)
    return TokenIds(stored, where)


def has_conversation(names: Collection[str], field: str) -> bool:
    return field in ("text", "messages") and any(shape.issubset(names) for shape in SHAPES)


def is_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int)


def has_content(names: Collection[str], field: str) -> bool:
    has_ids = field == "text" and "input_ids" in names
    return field in names or has_ids or has_conversation(names, field)


def read_record(
    given: Any, field: str, where: str, notes: set[str]
) -> str | Conversation | TokenIds | None:
    """Gives None for a conversation that is labelled as bad."""
    if not isinstance(given, dict):
        raise InputError(f'{given!r:.40} is no JSON object; write it as {{"{field}": "..."}}')
    record = filled(given)
    found: Any = record.get(field)
    if found is not None and (field == "input_ids" or is_numbers(found)):
        return read_ids(record, field, where)
    is_written = field != "text" and WRITTEN_TURNS.match(str(found))
    if found and (field in ("messages", "conversations") or isinstance(found, list) or is_written):
        found = read_labelled(record | {field: None, "messages": found}, where, notes)
    elif found and has_conversation(record, field):
        notes.add("records have a text and a conversation; --field messages takes the latter")
    elif has_conversation(record, field):
        found = read_labelled(record, where, notes)
    elif not found and field == "text" and "input_ids" in record:
        return read_ids(record, "input_ids", where)
    if found is BAD:
        return None
    if not isinstance(found, str | Conversation):
        raise InputError(
            f"{field!r} is null or no text (the fields are {[*given][:10]}); give --field"
        )
    text = found if isinstance(found, str) else json.dumps(found[:3], ensure_ascii=False)
    if UNDECODED.search(text):
        raise InputError(f"the record {NOT_UTF8}")
    return found
