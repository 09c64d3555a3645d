"""A fast stand-in for the reference tokenizers, used only where it gives the same ids."""

from indexed.text.engines.choice import EngineChoice, choose_engine
from indexed.text.engines.encoder import EncodedBatch, Encoder, EngineMismatchError

__all__ = ["EncodedBatch", "Encoder", "EngineChoice", "EngineMismatchError", "choose_engine"]
