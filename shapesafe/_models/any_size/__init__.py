"""Makes a whole model take any size: `size_rule`, `any_size` and `explain`."""

from .api import any_size, prober_for, size_rule
from .calls import Follow, Follower
from .growth import Output, OutputAxis
from .layer import AnySize
from .other_methods import OtherMethod
from .probed import ProbedRule, follow_hint
from .probes import Outcome, Prober, Sizes, run
from .unpadded import Unpadded
from .value_checks import Cause, Fault

__all__ = [
    "AnySize",
    "Cause",
    "Fault",
    "Follow",
    "Follower",
    "OtherMethod",
    "Outcome",
    "Output",
    "OutputAxis",
    "ProbedRule",
    "Prober",
    "Sizes",
    "Unpadded",
    "any_size",
    "follow_hint",
    "prober_for",
    "run",
    "size_rule",
]
