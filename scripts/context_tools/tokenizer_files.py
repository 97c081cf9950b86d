"""A tokenizer's files: where they are, what they say, and the copy that goes with the shards."""

import codecs
import json
import re
import tempfile
from pathlib import Path
from typing import Any

# What transformers may load with a tokenizer, as in run/checkpoint/tokenizer_files.c.
TOKENIZER_FILES = """tokenizer*.json vocab.json vocab.txt tekken.json tokenizer.model* spiece.model*
tiktoken.model* *.tiktoken merges.txt added_tokens.json special_tokens_map.json tokenization_*.py
chat_template.* additional_chat_templates/*.jinja""".split()  # noqa: SIM905
VOCABULARY = r"^vocab\.|^tekken\.|\.model|\.tiktoken$"
MODEL_CONFIGS = ["generation_config.json", "config.json"]
MASK = (1 << 64) - 1


def random_bits(word: Any, index: Any) -> Any:
    """That of backend/host/common.h, for Python's integers or NumPy's arrays of uint64."""
    x = (word + (index + 1) * 0x9E3779B97F4A7C15) & MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def checksum(data: bytes, first_index: int) -> int:
    """The checksum of backend/host/disk.c, but not yet taken modulo 2^64."""
    total = 0
    for index, at in enumerate(range(0, len(data), 8), first_index):
        word = data[at : at + 8]
        total += random_bits(int.from_bytes(word, "little") + (len(word) % 8 << 56), index)
    return total


class TokenizerFiles:
    def __init__(self, name: str) -> None:
        path, wanted = Path(name), TOKENIZER_FILES + MODEL_CONFIGS
        if not (path.exists() or path.suffix == ".json" or name.startswith((".", "/", "~"))):
            import huggingface_hub

            path = Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
        path = path / "tokenizer.json" if path.is_dir() else path
        self.folder = path.parent
        # Under another name, the file may lie among those of another tokenizer.
        beside = [f for p in wanted for f in self.folder.glob(p) if path.name == "tokenizer.json"]
        paths = {str(f.relative_to(self.folder)): f for f in beside if f.is_file()}
        vocabularies = [name for name in paths if re.search(VOCABULARY, name)]
        if path.exists() or not vocabularies:
            paths["tokenizer.json"] = path
        self.contents = {n: f.read_bytes().removeprefix(codecs.BOM_UTF8) for n, f in paths.items()}
        if "tokenizer.json" not in paths:
            self.convert()
        self.model_type = self.settings("config.json").get("model_type")
        ends = (self.settings(name).get("eos_token_id") for name in MODEL_CONFIGS)
        listed = (token for end in ends for token in (end if isinstance(end, list) else [end]))
        self.stops = [token for token in listed if isinstance(token, int)]

    def convert(self) -> None:
        """transformers converts the other forms, and knows their special tokens."""
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory() as folder:
            self.write(Path(folder))
            tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.contents["tokenizer.json"] = tokenizer.backend_tokenizer.to_str().encode()
        implied = {"tokenizer_class": type(tokenizer).__name__} | tokenizer.special_tokens_map
        self.replace("tokenizer_config.json", implied | self.settings("tokenizer_config.json"))

    def settings(self, name: str) -> dict[str, Any]:
        return dict(json.loads(self.contents.get(name, b"{}")))

    def replace(self, name: str, settings: dict[str, Any]) -> None:
        self.contents[name] = json.dumps(settings, indent=2).encode()

    def write(self, folder: Path) -> None:
        for name, content in self.contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    def fingerprint(self, doc_token: int) -> int:
        """Of the vocabulary, as run/checkpoint/tokenizer_files.c computes it."""
        description = self.settings("tokenizer.json")
        vocab = description["model"]["vocab"]
        if isinstance(vocab, list):  # a Unigram model's pairs of name and score
            vocab = {name: token for token, (name, _) in enumerate(vocab)}
        added = {token["content"]: token["id"] for token in description.get("added_tokens", [])}
        total = 0
        for name, token in (vocab | added).items():
            special = name in added or (len(name) > 2 and name[0] + name[-1] == "<>")
            if not special or token == doc_token:
                total += checksum(name.replace("\0", "\uffff").encode(), token << 32)
        return total & MASK
