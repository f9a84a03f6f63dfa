"""What a HyperBand search says about itself when a driver starts."""

from tune_resume.log import logger
from tune_resume.search.hyperband.fixed_order import VIRTUAL_WORKERS_PER_WORKER
from tune_resume.search.hyperband.state import HyperBandState

_SAMPLERS = {
    "bohb": 'Configurations come from BOHB\'s model; sampler="random" turns it off for a new search.',
    "random": "Configurations are sampled at random.",
    None: "Configurations are sampled as when the search began.",
}


def log_start(state: HyperBandState, workers: int) -> None:
    """`workers` is how many trials can run at once."""
    settings = state.settings
    brackets = "".join(f"\n  {spec}" for spec in state.specs)
    logger.info("%s's brackets, as trials at %s:%s", settings.scheduler, settings.time_attr, brackets)
    sampler = _SAMPLERS.get(settings.sampler, f"Configurations come from {settings.sampler}.")
    own_seed = "" if settings.sampler in _SAMPLERS else f", and a seed for {settings.sampler}"
    if settings.seed is None:
        logger.info(
            "%s To make a new search repeatable, pass %s(seed=0)%s.", sampler, settings.scheduler, own_seed
        )
        return
    logger.info(
        "%s The search repeats with seed=%d and parallelism=%s%s.",
        sampler,
        settings.seed,
        settings.parallelism,
        own_seed,
    )
    planned = VIRTUAL_WORKERS_PER_WORKER * (settings.parallelism or 1)
    if settings.sampler != "random" and workers > 2 * planned:
        logger.warning(
            "parallelism=%s leaves most workers idle: about %d trials run at once, and there is room for %d. "
            "It cannot change within a search, so for more, start a new one with parallelism=%d.",
            settings.parallelism,
            planned,
            workers,
            workers,
        )
