"""Makes a whole model take any size: `size_rule`, `any_size` and `explain`."""

from .api import any_size, prober_for, size_rule
from .calls import Call, Follow, Follower, find_followers, method_of, parameter_names
from .flow import NoCollectives
from .growth import Output, OutputAxis
from .layer import AnySize
from .other_methods import OtherMethod
from .probed import ProbedRule, follow_hint
from .probes import Outcome, Prober, Sizes, run
from .unpadded import Unpadded
from .value_checks import Cause, Fault

__all__ = [
    "AnySize",
    "Call",
    "Cause",
    "Fault",
    "Follow",
    "Follower",
    "NoCollectives",
    "OtherMethod",
    "Outcome",
    "Output",
    "OutputAxis",
    "ProbedRule",
    "Prober",
    "Sizes",
    "Unpadded",
    "any_size",
    "find_followers",
    "follow_hint",
    "method_of",
    "parameter_names",
    "prober_for",
    "run",
    "size_rule",
]
