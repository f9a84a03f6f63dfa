"""What the name of a result or an attribute says about its value.

Names are only hints. judge.py also tells a timing from a loss by how the two behave.
"""

import re
from functools import lru_cache

# Result keys of Ray's and of this package that say nothing about the training.
BOOKKEEPING_KEYS = frozenset(
    {
        *("config", "date", "experiment_id", "experiment_tag", "hostname", "node_ip", "perf", "pid"),
        *("trial_id", "timestamp", "time_this_iter_s", "time_total_s", "time_since_restore"),
        *("iterations_since_restore", "timesteps_since_restore", "checkpoint_dir_name", "should_checkpoint"),
        *("redelivered", "resume_note", "restored_from", "save_follows"),
    }
)


def _any_word(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"\b({'|'.join(patterns)})\b")


_CLOCK = _any_word(
    r"(run|wall|up|date)?time(s|rs?|stamps?)?|timings?|(wall)?clock|wall|date|elapsed|durations?|latency",
    r"took|eta|laps?|secs?|seconds?|minutes?|hours?|[mun]s$|(?<= )s$|speed|throughput|[fsi]ps|hz",
)
_PROCESS = _any_word(
    r"p?pid|host(name)?|thread id|process|proc|port|uuid",
    r"mem|memory|rss|v?ram|[kmg]i?b|(cpu|gpu) (percent|util\w*|usage|temp\w*)",
    r"calls?|called|cached?|compil\w+|restarts?|restore[ds]?|resume[ds]?|loads|loaded|saves",
)
_QUALITY = _any_word(
    r"loss(es)?|rewards?|returns?|scores?|errors?|err|objective|cost|nll|elbo|kl|r?mse|mae|perplexity|ppl",
    r"acc|accuracy|grad|norm",
)
_COARSE = _any_word(r"acc|accuracy|f1|precision|recall|auc|auroc|top ?\d|best|min|max")
_SCHEDULED = _any_word(
    r"lrs?|eta|rate|eps|epsilon|temp|temperature|alpha|beta|sigma|momentum|decay|weight|scale"
)
_CACHE = _any_word("cache[ds]?")
_COUNTER = re.compile(r"(^| )(epochs?|steps?|iter|iterations?|rounds?)$")


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    """`trainLoss/mean_2` becomes "train loss mean 2"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[a-z0-9]+", spaced.lower()))


def describes_the_process(name: str) -> bool:
    """A timing, a rate, an id, memory in use, or a count of calls."""
    *owners, last = map(_words, re.sub(r"\[\d+\]", "", name).split("."))
    # `data_time.average` is a timing, but `memory.position` belongs to a replay buffer.
    is_named_so = _PROCESS.search(last) or any(map(_CLOCK.search, [*owners, last]))
    return bool(is_named_so) and not measures_quality(last)


def holds_no_state(name: str) -> bool:
    """For what steps change in place: a timing or a cache."""
    words = _words(name)
    is_named_so = _CLOCK.search(words) or _CACHE.search(words)
    return bool(is_named_so) and not is_scheduled(name) and not counts_steps(name)


def measures_quality(name: str) -> bool:
    """A loss, a reward or the like, and not the time that it took to compute one."""
    words = _words(name)
    return bool(_QUALITY.search(words)) and not _CLOCK.search(words)


def changes_in_jumps(name: str) -> bool:
    """An accuracy or a best value so far, which noise leaves alone until it moves it by a whole unit."""
    return bool(_COARSE.search(_words(name)))


def is_scheduled(name: str) -> bool:
    """A learning rate or the like, which is often a round number that a lost schedule raises."""
    return bool(_SCHEDULED.search(_words(name)))


def counts_steps(name: str) -> bool:
    return bool(_COUNTER.search(_words(name)))
