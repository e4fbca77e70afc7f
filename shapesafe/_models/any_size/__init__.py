"""`any_size` makes a whole model take any size, and `size_rule` finds the sizes that it takes.

`api.find_rule` shows the stages of finding a rule, and `layer.PaddedCall.run` those of each call.
"""

from .api import any_size, prober_for, size_rule
from .arguments import Follow, Follower, Sizes, follow_hint
from .flow import Cause
from .layer import AnySize, OtherMethod, Unpadded
from .outputs import Output, OutputAxis
from .probe import Outcome, Prober, run
from .search import ProbedRule
from .value_checks import Fault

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
