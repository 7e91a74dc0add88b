"""Looks up out-of-vocabulary words in the GloVe file that a checkpoint was trained with."""

import os
from collections.abc import Iterable, Set
from typing import NamedTuple

import numpy as np

from vgkern.data.files import FilePath, InputError, format_names
from vgkern.data.vocabulary import Vocabulary, collect_words, read_vectors
from vgkern.training.checkpoints import Checkpoint

COMPARED_WORD_COUNT = 100  # vectors compared with the checkpoint's, to verify the GloVe file
MAX_LISTED_WORDS = 50


class WordReport(NamedTuple):
    """The result of look_up_words. Its string form is the message for the user."""

    word_count: int  # the number of distinct words
    words_without_vector: list[str]
    warning: str | None  # set if a required lookup failed

    def __str__(self) -> str:
        names = f": {format_names(self.words_without_vector, MAX_LISTED_WORDS)}" if self.words_without_vector else ""
        summary = f"{len(self.words_without_vector)} of {self.word_count} distinct words have no vector{names}"
        return f"{summary}\n{self.warning}" if self.warning else summary


def look_up_words(checkpoint: Checkpoint, sentences: Iterable[str], glove: FilePath | None = None) -> WordReport:
    """Add the out-of-vocabulary words of `sentences` to the loaded model. `glove` overrides the recorded path."""
    grounding_model, words = checkpoint.grounding_model, collect_words(sentences)
    new_words = words - {*grounding_model.vocabulary.words, *grounding_model.vocabulary.missing_words}
    warning = None
    if glove is not None:
        grounding_model.set_vocabulary(_extend_vocabulary(grounding_model.vocabulary, new_words, glove))
    elif new_words:
        try:
            grounding_model.set_vocabulary(
                _extend_vocabulary(grounding_model.vocabulary, new_words, _get_recorded_glove_path(checkpoint))
            )
        except InputError as error:
            warning = (
                f"warning: could not look up {format_names(sorted(new_words), MAX_LISTED_WORDS)} "
                f"({error}), so their vectors are zero. Pass the run's GloVe file as --glove."
            )
    return WordReport(len(words), sorted(word for word in words if word not in grounding_model.vocabulary), warning)


def _get_recorded_glove_path(checkpoint: Checkpoint) -> str:
    if (path := checkpoint.provenance.glove) is None:
        raise InputError("the checkpoint has no GloVe path")
    if not os.path.isfile(path):
        raise InputError(f"the GloVe file {path} does not exist")
    return path


def _extend_vocabulary(vocabulary: Vocabulary, new_words: Set[str], path: FilePath) -> Vocabulary:
    expected_vectors = dict(zip(vocabulary.words[:COMPARED_WORD_COUNT], vocabulary.vectors.numpy(), strict=False))
    vectors = read_vectors(path, new_words | expected_vectors.keys())
    for word, vector in expected_vectors.items():
        if word not in vectors or not np.array_equal(vectors[word], vector):
            difference = "a different" if word in vectors else "no"
            raise InputError(f"{path}: has {difference} vector for {word!r}, expected the GloVe file used in training")
    return vocabulary.add_words(vectors, new_words - vectors.keys())
