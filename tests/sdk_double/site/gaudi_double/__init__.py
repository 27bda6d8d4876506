"""The workings of the SDK double, and the controls that a test has over it. Importing this does not import torch."""

from .faults import set_fault
from .record import counts
from .refusal import Refusal
from .warmup import begin_warmup, end_warmup

__all__ = ["Refusal", "begin_warmup", "counts", "end_warmup", "set_fault"]
