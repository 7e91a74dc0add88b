"""Matching of video ids between annotations, predictions, durations and features."""

import re
import unicodedata
from collections.abc import Iterable

from vgkern.data.files import format_names

_VIDEO_SUFFIX = re.compile(r"\.(avi|mp4|m4v|mkv|mov|webm|mpe?g|flv|wmv)$", re.IGNORECASE)


def normalize_video_id(video_id: str) -> str:
    """Strip the directory, a leading "v_" and a video file suffix, which often differ between files."""
    return _VIDEO_SUFFIX.sub("", _split_directory(video_id)[1]).removeprefix("v_")


class VideoIdIndex:
    """Maps a video id to the matching key of a feature set or a duration table."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._keys = {unicodedata.normalize("NFC", key): key for key in keys}
        self._keys_by_normalized_id: dict[str, list[str]] = {}
        for video_id, key in self._keys.items():
            self._keys_by_normalized_id.setdefault(normalize_video_id(video_id), []).append(key)

    def __contains__(self, video_id: str) -> bool:
        return normalize_video_id(video_id) in self._keys_by_normalized_id

    def find_key(self, video_id: str) -> str:
        """Return the key equal to `video_id`, or else the only key with the same normalized id."""
        if video_id in self._keys:
            return self._keys[video_id]
        keys = self._keys_by_normalized_id.get(normalize_video_id(video_id), [])
        keys = [key for key in keys if _split_directory(key)[0] == _split_directory(video_id)[0]] or keys
        if len(keys) != 1:
            raise ValueError(f"expected one entry for video id {video_id!r}, found {format_names(keys) or 'none'}")
        return keys[0]

    def require_distinct_keys(self, video_ids: Iterable[str]) -> None:
        """Raise ValueError if ids in two different directories match the same key."""
        first_ids: dict[str, str] = {}
        for video_id in video_ids:
            if directory := _split_directory(video_id)[0]:
                first_id = first_ids.setdefault(key := self.find_key(video_id), video_id)
                if _split_directory(first_id)[0] != directory:
                    raise ValueError(
                        f"video ids {first_id!r} and {video_id!r} both match {key!r}; expected one entry per video"
                    )


def _split_directory(video_id: str) -> tuple[str, str]:
    directory, _, name = video_id.replace("\\", "/").rpartition("/")
    return directory, name
