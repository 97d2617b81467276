"""Text normalization and tokenization for SigLIP and CLIP, without importing transformers."""

import json
import string
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nearshot.arrays import Ids


def normalize_text(text: str) -> str:
    """Return the form in which texts are embedded and compared: NFKC, lower case, single spaces."""
    text = text.encode(errors="replace").decode()  # A command line can contain lone surrogates.
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


class Tokenizer:
    """Converts texts to fixed-length rows of token ids.

    Args:
        directory: Contains `tokenizer_config.json`, and a SentencePiece model or `tokenizer.json`.
        context_length: The number of tokens that each text is padded or truncated to.
    """

    def __init__(self, directory: Path, context_length: int) -> None:
        self.context_length = context_length
        config = json.loads((directory / "tokenizer_config.json").read_bytes())

        # A SentencePiece model loads twenty times faster than the same vocabulary as JSON.
        sentencepiece_path = next(directory.glob("*.model"), None)
        if sentencepiece_path:
            self._vocabulary = _load_sentencepiece(sentencepiece_path)
        else:
            self._vocabulary = _load_tokenizer_json(directory / "tokenizer.json")

        pad_token = config["pad_token"]
        if not isinstance(pad_token, str):
            pad_token = pad_token["content"]
        self._pad_id = self._vocabulary.get_token_id(pad_token)

        is_siglip_1 = config.get("tokenizer_class") == "SiglipTokenizer"
        deleted_characters = string.punctuation if is_siglip_1 else ""  # as in its training
        self._deletion_table = str.maketrans("", "", deleted_characters)

    def __call__(self, texts: Sequence[str]) -> Ids:
        """Return `(len(texts), context_length)` token ids. A truncated text keeps its EOS token."""
        rows = np.full((len(texts), self.context_length), self._pad_id, np.int64)
        for row, text in zip(rows, texts, strict=True):
            *body_ids, eos_id = self._encode_text(text)
            token_ids = [*body_ids[: self.context_length - 1], eos_id]
            row[: len(token_ids)] = token_ids
        return rows

    def is_truncated(self, text: str) -> bool:
        """Return whether `text` has more than `context_length` tokens."""
        return len(self._encode_text(text)) > self.context_length

    def _encode_text(self, text: str) -> list[int]:
        return self._vocabulary.encode_text(normalize_text(text).translate(self._deletion_table))


class _Vocabulary(NamedTuple):
    """The operations that `Tokenizer` needs from either tokenizer library."""

    encode_text: Callable[[str], list[int]]
    get_token_id: Callable[[str], int | None]


def _load_sentencepiece(path: Path) -> _Vocabulary:
    from sentencepiece import SentencePieceProcessor

    processor = SentencePieceProcessor(model_proto=path.read_bytes(), add_eos=True)
    return _Vocabulary(processor.encode, processor.piece_to_id)


def _load_tokenizer_json(path: Path) -> _Vocabulary:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_buffer(path.read_bytes())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # Treat "<|endoftext|>" in a query as plain text.
    return _Vocabulary(lambda text: tokenizer.encode(text).ids, tokenizer.token_to_id)
