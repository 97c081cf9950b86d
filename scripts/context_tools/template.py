"""Asks a chat template what a server would send for each answer, and what would come back."""

import contextlib
import difflib
import functools
import os
import re
from collections.abc import Iterator
from typing import Any

from .faults import InputError
from .records import REASONING, Conversation, Message

ASKED, ANSWERED = "9081700171809", "9081700271809"  # no filter of a template changes digits
PROBE = [{"role": "user", "content": "question"}, {"role": "assistant", "content": ANSWERED}]
ADVICE = "edit the template in a copy of the tokenizer's folder"


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.source = tokenizer, str(tokenizer.chat_template)
        self.sample = self.render(PROBE, {})
        if not (after := self.sample.rstrip().partition(ANSWERED)[2]):
            raise InputError(f"the chat template writes no answer, or no end after it; {ADVICE}")
        added = tokenizer.added_tokens_decoder.values()
        found = [token for token in added if token.content.strip() and token.content in after]
        ends = [(not t.special, after.find(t.content) + len(t.content)) for t in found]
        self.after_end_token = after[min(ends)[1] :] if ends else ""

    @functools.cached_property
    def end_of_thought(self) -> str:
        """What the template writes between an answer's reasoning and its content, if anything."""
        with contextlib.suppress(InputError):
            text = self.render([PROBE[0], PROBE[1] | dict.fromkeys(REASONING, ASKED)], {})
            if found := re.search(f"(?s).*{ASKED}(.*){ANSWERED}", text):
                return found[1].strip()
        return ""

    def render(self, messages: list[Message], options: dict[str, Any], prompt: bool = False) -> str:
        """This is apply_chat_template, except that it passes a content of None on."""
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            source = self.tokenizer.get_chat_template(tools=options.get("tools"))
            given = self.tokenizer.special_tokens_map | options | {"add_generation_prompt": prompt}
            return str(render_jinja_template([messages], chat_template=source, **given)[0][0])
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"the chat template fails ({error!s:.300}); mend the record, or {ADVICE}"
            ) from None

    def exchanges(self, conversation: Conversation) -> Iterator[tuple[str, str]]:
        """Each prompt, and its answer through the end token. Last comes all, with no answer."""
        messages, answers, options = conversation[:3]
        for i in answers:
            prompt = self.render(messages[:i], options, prompt=True)
            whole = self.render(messages[: i + 1], options)
            stable = whole.startswith(prompt)
            answer = whole[len(prompt) :] if stable else self.align(messages[: i + 1], options)
            if not (prompt and answer.strip() and whole.endswith(answer)):
                raise InputError(f"the chat template hides where message {i + 1} starts; {ADVICE}")
            yield prompt, answer.rstrip().removesuffix(self.after_end_token)
        if stable or i + 1 < len(messages):
            yield self.render(messages, options), ""

    def align(self, messages: list[Message], options: dict[str, Any]) -> str:
        """Finds the last message's text where the template then writes the prompt differently.
        It starts after the last words that the heading of its turn shares with the prompt."""
        *earlier, question, answer = messages
        earlier.append(question | {"content": f"{question.get('content') or ''}{ASKED}"})
        asked, answered, probed = (
            self.render(earlier + last, options, prompt=not last).rpartition(ASKED)[2]
            for last in ([], [answer], PROBE[1:])
        )
        words = re.compile(r"(?s)<[^<>\s]*>|\w+|.").findall
        heading = words(os.path.commonprefix([answered, probed]))
        shared = difflib.SequenceMatcher(None, words(asked), heading, False).get_matching_blocks()
        end = max((block.b + block.size for block in shared if block.size), default=0)
        return answered[len("".join(heading[:end])) :]
