"""`any_size` makes a whole model take any size, and `size_rule` finds the sizes that it takes.

`api.find_rule` shows the stages of finding a rule, and `layer.PaddedCall.run` those of each call.
"""

from .api import any_size, prober_for, size_rule
from .arguments import Arguments, Follow, Follower, Sizes, find_followers, method_of
from .flow import Cause
from .layer import AnySizeLayer, MethodGuard, UnpaddedCalls
from .outputs import Output, OutputAxis
from .probe import Prober, call_method
from .search import ProbedRule
from .value_checks import Fault

__all__ = [
    "AnySizeLayer",
    "Arguments",
    "Cause",
    "Fault",
    "Follow",
    "Follower",
    "MethodGuard",
    "Output",
    "OutputAxis",
    "ProbedRule",
    "Prober",
    "Sizes",
    "UnpaddedCalls",
    "any_size",
    "call_method",
    "find_followers",
    "method_of",
    "prober_for",
    "size_rule",
]
