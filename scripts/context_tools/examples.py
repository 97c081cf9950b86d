"""Turns records with prompts and answers into documents, which are then packed whole.
Each document starts with the document token, and has ~id for a token that is no target."""

import itertools
from argparse import Namespace

from .chat import Chat
from .encoders import Encoder, HuggingFace
from .faults import InputError
from .records import Conversation, TokenIds


class Examples:
    def __init__(self, encoder: Encoder, flags: Namespace, notes: set[str]) -> None:
        self.encoder, self.flags, self.notes = encoder, flags, notes
        self.chat: Chat | None = None
        self.unserved_doc_token = False  # some prompt has it only because its document needs one
        self.answer_ends: set[int] = set()  # the special tokens that have ended an answer

    def require(self, record: Conversation | TokenIds) -> None:
        """Refuses flags with which no record of this kind can be read."""
        encoder = self.encoder
        if isinstance(record, TokenIds):
            if self.flags.tokenizer is None:
                raise InputError(
                    f"{record.where} has token ids; give the --tokenizer that made them"
                )
            return
        has_template = isinstance(encoder, HuggingFace) and encoder.library.chat_template
        is_joined = record.pair and not has_template
        if not is_joined and (self.flags.literal or not has_template):
            raise InputError(
                f"{record.where} is a conversation, which needs a chat template and no --literal; "
                "give --tokenizer a chat model's name or folder, or add a chat_template.jinja to it"
            )
        if has_template and isinstance(encoder, HuggingFace) and not self.chat:
            self.chat = Chat(encoder)

    def joined(self, prompt: str, completion: str) -> list[int]:
        encoder, doc_token = self.encoder, self.encoder.doc_token
        (asked,), answer = encoder.encode([prompt]), encoder.encode_answer(prompt, completion)
        end = [*encoder.eos, doc_token][0]
        answer += [end] if answer[-1:] != [end] else []
        starts = asked[:1] == [doc_token]
        self.unserved_doc_token |= not (starts or encoder.serves_doc_token)
        return [~token for token in (asked if starts else [doc_token, *asked])] + answer

    def checked(self, ids: list[int]) -> list[int]:
        doc_token, vocab = self.encoder.doc_token, self.encoder.vocab
        if (highest := max(max(ids), ~min(ids))) >= vocab:
            raise InputError(
                f"it has the id {highest}, but the tokenizer has only {vocab} tokens; give the "
                "--tokenizer that made it"
            )
        if ids[0] in (doc_token, ~doc_token):
            return [~doc_token, *ids[1:]]
        self.unserved_doc_token |= ids[0] < 0
        return [~doc_token, *ids]

    def check_prompt_is_seen(self, document: list[int]) -> None:
        """Attention stops at a document token, so a prompt before one would reach no answer."""
        marks = (self.encoder.doc_token, ~self.encoder.doc_token)
        stretches = itertools.groupby(document, marks.__contains__)
        has_target = [max(tokens) >= 0 for is_mark, tokens in stretches if not is_mark]
        if not all(has_target[:-1]):
            raise InputError(f"the record {self.encoder.stray_doc_token()}")

    def encode(self, record: Conversation | TokenIds) -> list[list[int]]:
        if isinstance(record, TokenIds):
            documents = [self.checked(record.ids)]
        elif self.chat:
            if record.options["tools"] and "tools" not in self.chat.template.source:
                self.notes.add("the chat template does not write a record's tools")
            documents = self.chat.encode(record)
            self.unserved_doc_token |= not self.chat.serves_doc_token
        else:
            documents = [self.joined(*record.pair or ())]
        if max(map(max, documents)) < 0:
            raise InputError("none of its tokens is a target")
        for document in documents:
            self.check_prompt_is_seen(document)
            ends = {a for a, b in itertools.pairwise([*document, -1]) if a >= 0 > b}
            self.answer_ends |= ends & self.encoder.spellable
        return documents
