"""Readers for annotations, clip features and word vectors, and batch construction."""

from vgkern.data.annotations import read_annotations
from vgkern.data.features import FeatureStore, open_features
from vgkern.data.files import InputError
from vgkern.data.records import Annotation

__all__ = ["Annotation", "FeatureStore", "InputError", "open_features", "read_annotations"]
