"""Continuous batching and the prefix cache, for every engine and every kind of decoding."""

from logitkit.decoding.scheduling.jobs import Job, Reducer, TokenSequence
from logitkit.decoding.scheduling.scheduler import QUEUE_LENGTH, JobScheduler

__all__ = ["QUEUE_LENGTH", "Job", "JobScheduler", "Reducer", "TokenSequence"]
