"""The stored kinds that a listing shows in a special way. Any other is shown by its arrays and parts.

A listing reads other people's checkpoints, so it cannot ask the handlers, which import pickle.
"""

ACTOR = "actor"
PICKLE = "pickle"
SET = "set"
NOT_SAVED = ("left_out", "lock", "logger", "owner")
SHOWN_ON_ONE_LINE = ("list", SET, "deque")  # if all of their items are plain values
SHOWN_WITH_CLASS = ("module", "optimizer", "object", "keras")
