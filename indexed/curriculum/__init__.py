"""Score every training sample, and train from easy to hard: DeepSpeed's analyzer and sampler."""

from indexed.curriculum.analysis import analyze
from indexed.curriculum.metrics import Metric
from indexed.curriculum.sampler import CurriculumSampler
from indexed.curriculum.samples import TrainingSamples

__all__ = ["CurriculumSampler", "Metric", "TrainingSamples", "analyze"]
