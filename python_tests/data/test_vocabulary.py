import tracemalloc

import pytest

from vgkern.data import InputError
from vgkern.data.vocabulary import read_glove, tokenize


def test_tokenize_splits_punctuation_and_clitics():
    assert tokenize("The man\u2019s café doesn't close.") == [
        "the",
        "man",
        "'s",
        "café",
        "does",
        "n't",
        "close",
        ".",
    ]


def test_glove_accepts_bom_header_and_duplicate_words(tmp_path):
    (tmp_path / "g").write_bytes("\ufeff3 2\r\nthe 1 2 \r\n\r\n. . . 9 9\r\n. 3 4\nthe 7 7\n".encode())
    vocabulary = read_glove(tmp_path / "g", ["The end."])
    assert vocabulary.make_embedding_table()[vocabulary.encode("The end.")].tolist() == [[1, 2], [0, 0], [3, 4]]


@pytest.mark.parametrize(
    "text, message",
    [("a 1 2\nb 1\n", "line 2: expected a word and 2"), ("a 1 x\n", "line 1: could not"), ("z 1\n", "none of")],
)
def test_invalid_glove_reports_cause(tmp_path, text, message):
    (tmp_path / "g").write_text(text)
    with pytest.raises(InputError, match=message):
        read_glove(tmp_path / "g", ["a b"])


def test_glove_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr("vgkern.data.vocabulary.FREQUENT_WORD_COUNT", 10)
    (tmp_path / "g").write_text("".join(f"w{index}{' 0.12345' * 100}\n" for index in range(20_000)))
    tracemalloc.start()
    vocabulary = read_glove(tmp_path / "g", ["w19999"])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(vocabulary.words) == 11
    assert peak_bytes < (tmp_path / "g").stat().st_size / 20
