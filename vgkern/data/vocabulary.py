"""Tokenization and GloVe word vectors."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence, Set

import numpy as np
import torch

from vgkern.data.files import FilePath, InputError, open_text, wrap_parse_errors

PADDING, UNKNOWN = 0, 1
MAX_SENTENCE_WORDS = 512  # the longest sentence in the standard datasets has 159
FREQUENT_WORD_COUNT = 20_000  # a GloVe file's first lines are its most frequent words

# Punctuation and clitics are separate tokens, as in GloVe's vocabulary: "doesn't." is "does", "n't", ".".
_TOKEN = re.compile(r"\w+?(?=n't\b)|n't\b|'(?:s|re|ve|ll|d|m)\b|\w+|[^\w\s]")
_FIELD = re.compile(r"[^ \t\n]+")


def tokenize(sentence: str) -> list[str]:
    return _TOKEN.findall(
        unicodedata.normalize("NFC", sentence).lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    )


class Vocabulary:
    """Words and their (words, word_dim) vectors. Word ids follow PADDING and UNKNOWN, whose vectors are zero."""

    def __init__(self, words: Sequence[str], vectors: torch.Tensor, missing_words: Iterable[str] = ()) -> None:
        self.words, self.vectors = list(words), vectors
        self.missing_words = set(missing_words)  # words known to be missing from the GloVe file
        self._word_ids = {word: index for index, word in enumerate(words, UNKNOWN + 1)}

    def __contains__(self, word: str) -> bool:
        return word in self._word_ids

    def add_words(self, vectors: Mapping[str, np.ndarray], missing_words: Set[str]) -> "Vocabulary":
        """Return a copy with `vectors` and `missing_words` added. Existing words keep their ids."""
        new_words = [word for word in vectors if word not in self]
        rows = [torch.from_numpy(vectors[word])[None] for word in new_words]
        return Vocabulary(self.words + new_words, torch.cat([self.vectors, *rows]), self.missing_words | missing_words)

    def encode(self, sentence: str) -> list[int]:
        """Return the word ids of `sentence`, or [UNKNOWN] if it is empty."""
        tokens = tokenize(sentence)
        if len(tokens) > MAX_SENTENCE_WORDS:
            raise InputError(
                f"sentence {sentence[:40]!r}... has {len(tokens)} words, expected at most {MAX_SENTENCE_WORDS}"
            )
        return [self._word_ids.get(token, UNKNOWN) for token in tokens] or [UNKNOWN]

    def make_embedding_table(self) -> torch.Tensor:
        """Return the (ids, word_dim) embedding matrix."""
        return torch.nn.functional.pad(self.vectors, (0, 0, UNKNOWN + 1, 0))


def collect_words(sentences: Iterable[str]) -> set[str]:
    return {token for sentence in sentences for token in tokenize(sentence)}


def read_glove(path: FilePath, sentences: Iterable[str]) -> Vocabulary:
    """Load the vectors of the words in `sentences`, and of the most frequent words for later predictions."""
    required_words = collect_words(sentences)
    vectors = read_vectors(path, required_words, FREQUENT_WORD_COUNT)
    if required_words.isdisjoint(vectors):
        raise InputError(f"{path}: has a vector for none of the {len(required_words)} words in the annotations")
    return Vocabulary(list(vectors), torch.from_numpy(np.stack(list(vectors.values()))), required_words - set(vectors))


def read_vectors(path: FilePath, required_words: Set[str], frequent_count: int = 0) -> dict[str, np.ndarray]:
    """Stream a GloVe text file, and return the vectors of `required_words` and of its first `frequent_count` words."""
    vectors: dict[str, np.ndarray] = {}
    word_dim = 0
    with open_text(path) as file:
        for line_number, line in enumerate(file, 1):
            first_field = _FIELD.search(line)
            if first_field is None or (
                word_dim and len(vectors) >= frequent_count and first_field[0] not in required_words
            ):
                continue
            word, *fields = _FIELD.findall(line)
            if word_dim == 0 and word.isdigit() and len(fields) == 1:
                continue  # word2vec's header of two counts
            word_dim = word_dim or len(fields)
            with wrap_parse_errors(f"{path}, line {line_number}"):
                if len(fields) < max(word_dim, 1):
                    raise ValueError(
                        f"expected a word and {word_dim or 'at least 1'} values, got {len(fields)} after {word!r:.40}"
                    )
                # Extra fields indicate a token with spaces, as in GloVe 840B, which `tokenize` never produces.
                if len(fields) == word_dim and word not in vectors:
                    vectors[word] = np.array(fields, np.float32)
                    if not np.isfinite(vectors[word]).all():
                        raise ValueError(f"the vector of {word!r} contains NaN or infinity, expected finite values")
                    if len(vectors) >= max(frequent_count, len(required_words)) and required_words <= vectors.keys():
                        break
    return vectors
