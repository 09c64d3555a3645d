"""Retro preprocessing: a database of chunks, an index of their embeddings, and each sample's neighbours."""

from indexed.retro.dataset import RetroDataset
from indexed.retro.project import Project
from indexed.retro.tasks import build

__all__ = ["Project", "RetroDataset", "build"]
