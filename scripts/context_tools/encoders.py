"""Tokenizers, and what they put around a document."""

import tempfile
from pathlib import Path
from typing import Any

from .faults import InputError
from .tokenizer_files import TokenizerFiles

try:  # scripts/setup puts version 1 there. It is many times faster than the one transformers pins.
    from newer import tokenizers
except ModuleNotFoundError:
    import tokenizers  # type: ignore[no-redef]

# For tokenizers that add no token to a text themselves, like GPT-2's and SmolLM2's.
DOC_TOKEN_NAMES = ["<|endoftext|>", "<|begin_of_text|>", "<s>", "<bos>", "</s>", "<eos>"]
# For a tokenizer.json with no file beside it that names the EOS.
EOS_OF = {"<s>": "</s>", "<bos>": "<eos>", "<|begin_of_text|>": "<|end_of_text|>"}


class Encoder:
    """One token per byte of UTF-8, as train reads text."""

    vocab, ids = 256, {chr(byte): byte for byte in range(128)}
    fingerprint = 1
    doc_token = 255  # the byte that UTF-8 never uses
    end_token: int | None = None  # goes after each document
    eos: list[int] = []  # or none
    serves_doc_token = False  # is it the BOS, which the tokenizer puts before any prompt?
    spellable: frozenset[int] = frozenset()  # the special tokens that a text may spell out

    def __init__(self, given: str | None) -> None:
        if given is not None:
            self.doc_token = int(given) if given.isdecimal() else self.ids.get(given, -1)
        if not 0 <= self.doc_token < self.vocab:
            raise InputError(
                f"the tokenizer has no document token {given or 'of its own'}; give --doc-token "
                f"one of its tokens, by name or as an id from 0 to {self.vocab - 1}"
            )

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def encode_answer(self, prompt: str, answer: str) -> list[int]:
        """The prompt's last token is fixed when the model starts to write. If an answer would merge
        with it, it is encoded after a control character: alone, some tokenizers add a space."""
        for before in (prompt[-64:], "\a", ""):
            context, both = self.encode([before, before + answer])
            if both[: len(context)] == context:
                break
        return both[len(context) :]

    def stray_doc_token(self) -> str:
        return f"has the document token {self.doc_token} inside it; give another --doc-token"


class HuggingFace(Encoder):
    """A tokenizer.json, given as a file, a model's folder or a model's name on the hub."""

    def __init__(self, name: str, doc_token: str | None, literal: bool, notes: set[str]) -> None:
        from transformers import PreTrainedTokenizerFast  # AutoTokenizer changes some ids

        try:
            self.files = TokenizerFiles(name)
            with tempfile.TemporaryDirectory() as folder:
                self.files.write(Path(folder))
                self.library: Any = PreTrainedTokenizerFast.from_pretrained(folder)
            before, after = self.load(literal)
        except Exception as error:  # the libraries raise nothing narrower
            raise InputError(
                f"--tokenizer {name} cannot be loaded ({error!s:.300}); give a tokenizer.json, a "
                "tokenizer's folder, a model's name on Hugging Face, or bytes"
            ) from None
        self.names = {token: name for name, token in self.ids.items()}
        self.vocab, added = max(self.names, default=0) + 1, self.library.get_added_vocab()
        self.spellable = frozenset(() if literal else added.values())
        guessed = [self.ids.get(EOS_OF.get(self.names[bos], "")) for bos in before[:1]]
        stated = [self.library.eos_token_id, *self.files.stops, *after[-1:], *guessed]
        self.eos = [token for token in stated if token in self.names][:1]
        usual, plain = ([ids[n] for n in DOC_TOKEN_NAMES if n in ids] for ids in (added, self.ids))
        self.doc_token = [*before, *after, *usual, *self.eos, *plain, -1][0]
        super().__init__(doc_token)
        self.serves_doc_token = before[:1] == [self.doc_token]
        self.fingerprint = self.files.fingerprint(self.doc_token)
        if before and not self.eos:
            notes.add("the tokenizer names no EOS in a tokenizer_config.json, so texts get none")
        elif before and self.eos[0] not in (before[0], self.doc_token):
            self.end_token = self.eos[0]

    def load(self, literal: bool) -> tuple[list[int], list[int]]:
        """Returns what the tokenizer puts before a text, and after it."""
        loaded = self.library.backend_tokenizer
        loaded.no_padding()  # either of these would silently change documents
        loaded.no_truncation()
        loaded.encode_special_tokens = literal
        self.ids, self.options = loaded.get_vocab(), {"add_special_tokens": False}
        self.encode_batch = loaded.encode_batch_fast
        if hasattr(tokenizers.Tokenizer, "compile"):
            faster = tokenizers.Tokenizer.from_str(loaded.to_str()).compile()
            self.encode_batch, self.options["encode_special_tokens"] = faster.encode_batch, literal
        added, around = loaded.encode("").ids, loaded.encode("a").ids
        count = next((i for i, token in enumerate(around) if token not in added), len(added))
        # In some folders only this setting asks for the BOS, and transformers 5 passes over it.
        asked = self.files.settings("tokenizer_config.json").get("add_bos_token")
        bos = [self.library.bos_token_id] if asked and self.library.bos_token else []
        return added[:count] or bos, added[count:]

    def encode(self, texts: list[str]) -> list[list[int]]:
        try:
            return [one.ids for one in self.encode_batch(texts, **self.options)]
        except Exception as error:
            raise InputError(f"--tokenizer fails on this text ({error}); use another") from None

    def decode(self, ids: list[int]) -> str:
        return str(self.library.decode(ids))

    def save(self, folder: Path, answer_ends: list[int] | None) -> None:
        """Writes the tokenizer for the trained model, with the tokens at which that should stop.
        `answer_ends` is None for a corpus of texts."""
        files = self.files
        learned = self.doc_token if self.end_token is None else self.end_token  # after a text
        if "tokenizer_class" not in (config := files.settings("tokenizer_config.json")):
            # Without a class, transformers would choose one by the model's type.
            bos, eos = self.names.get(self.doc_token), self.names.get(learned)
            roles = {"bos_token": bos, "eos_token": eos}
            config = {"tokenizer_class": "PreTrainedTokenizerFast"} | roles | config
            files.replace("tokenizer_config.json", config)
        generation: dict[str, Any] = {"bos_token_id": self.doc_token}
        stops = [*self.eos, learned]
        if answer_ends is not None:
            # train reads the first, to see whether the model must learn a new end.
            new_first = sorted(answer_ends, key=files.stops.__contains__)
            generation, stops = files.settings("generation_config.json"), new_first + files.stops
        stops = [*dict.fromkeys(stops + self.eos)] or [learned]
        generation["eos_token_id"] = stops if len(stops) > 1 else stops[0]
        files.replace("generation_config.json", generation)
        files.write(folder)
