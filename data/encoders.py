"""Turns pieces of documents into tokens, with one document token before each document."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
from corpus import InputError, Piece

# For tokenizers that add no token to a text themselves, like GPT-2's and SmolLM2's.
DOC_TOKEN_NAMES = ["<|endoftext|>", "<|begin_of_text|>", "<s>", "<bos>", "</s>", "<eos>"]


class Bytes:
    """One token per byte of UTF-8, as train reads text."""

    vocab = 256

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def default_doc_token(self) -> int | None:
        return 255  # the byte that UTF-8 never uses

    def find(self, name: str) -> int | None:
        return ord(name) if len(name.encode()) == 1 else None

    def spell(self, token: int) -> list[int]:
        return [token]


class HuggingFace:
    """A tokenizer.json, given as a file, a model's folder or a model's name on the hub."""

    def __init__(self, name: str) -> None:
        path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
        local = path.exists() or path.suffix == ".json" or name.startswith((".", "/", "~"))
        loader: Any = tokenizers.Tokenizer
        try:
            loaded = loader.from_file(str(path)) if local else loader.from_pretrained(name)
            added = json.loads(loaded.to_str())["added_tokens"]
            # Padding or truncation, if the file asks for them, would silently change documents.
            if hasattr(loaded, "compile"):  # tokenizers 1.0 and later
                loaded.padding = loaded.truncation = None
                loaded = loaded.compile()
            else:
                loaded.no_padding()
                loaded.no_truncation()
        except Exception as error:  # the library raises nothing narrower
            cause = " ".join(str(error).split())
            raise InputError(
                f"--tokenizer {path if local else name} cannot be loaded ({cause:.300}); give a "
                "tokenizer.json, a folder with one, a model's name on Hugging Face, or bytes"
            ) from None
        self.tokenizer = loaded
        self.ids: dict[str, int] = loaded.get_vocab()
        self.special_names = {self.ids[token["content"]]: token["content"] for token in added}
        self.vocab = max(self.ids.values(), default=0) + 1

    def encode(self, texts: list[str]) -> list[list[int]]:
        try:
            return [one.ids for one in self.tokenizer.encode_batch(texts, add_special_tokens=False)]
        except Exception as error:
            raise InputError(f"--tokenizer fails on this text ({error}); use another") from None

    def default_doc_token(self) -> int | None:
        if added := self.tokenizer.encode("").ids:
            return int(added[0])
        return next((self.ids[name] for name in DOC_TOKEN_NAMES if name in self.ids), None)

    def find(self, name: str) -> int | None:
        return self.ids.get(name)

    def spell(self, token: int) -> list[int]:
        """A special token's name as ordinary text: cut in two, it no longer matches."""
        name = self.special_names.get(token)
        if not name:
            return [token]
        first, second = self.encode([name[:-2], name[-2:]])
        return first + second


class Encoder:
    def __init__(self, tokenizer: str, doc_token: str | None) -> None:
        self.tokenizer = Bytes() if tokenizer == "bytes" else HuggingFace(tokenizer)
        self.vocab = self.tokenizer.vocab
        self.doc_token = self.choose_doc_token(doc_token)
        self.spelled = 0  # how often a text held the document token's name

    def choose_doc_token(self, given: str | None) -> int:
        if given is None:
            token = self.tokenizer.default_doc_token()
        else:
            token = int(given) if given.isdecimal() else self.tokenizer.find(given)
        if token is None or token >= self.vocab:
            fault = "usual document token" if given is None else f"token {given}"
            raise InputError(
                f"the tokenizer has no {fault}; give --doc-token one of its tokens, by name or as "
                f"an id from 0 to {self.vocab - 1}"
            )
        return token

    def without_doc_token(self, ids: list[int], where: str) -> list[int]:
        if self.doc_token not in ids:
            return ids
        spelling = self.tokenizer.spell(self.doc_token)
        if self.doc_token in spelling:
            raise InputError(
                f"{where} has token {self.doc_token} in its text, where it would start a document; "
                "give --doc-token a token that text never yields"
            )
        self.spelled += ids.count(self.doc_token)
        return [t for token in ids for t in (spelling if token == self.doc_token else [token])]

    def encode(self, pieces: list[Piece]) -> Iterator[list[int]]:
        """Many tokenizers treat the start of a text specially. So a piece that continues a document
        is encoded behind its context, whose own tokens are then dropped."""
        encoded = self.tokenizer.encode([piece.context + piece.text for piece in pieces])
        for piece, ids in zip(pieces, encoded, strict=True):
            if not piece.context:
                yield [self.doc_token, *self.without_doc_token(ids, piece.where)]
                continue
            context = self.tokenizer.encode([piece.context])[0]
            if ids[: len(context)] == context:
                ids = ids[len(context) :]
            else:  # a token spans the cut
                ids = self.tokenizer.encode([piece.text])[0]
            yield self.without_doc_token(ids, piece.where)
