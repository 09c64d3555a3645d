"""Retro preprocessing: a database of chunks, an index of their embeddings, and each sample's neighbours."""

from indexed.retro.dataset import RetroDataset
from indexed.retro.project import Project

__all__ = ["Project", "RetroDataset"]
