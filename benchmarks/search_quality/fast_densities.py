"""The two library calls in which hpbandster's model spends nearly all its time, without their overhead.

They give the same numbers, which `check` tests. That leaves time for enough seeds to tell searches apart.
"""

import sys
from contextlib import contextmanager
from statistics import NormalDist
from unittest import mock

import numpy as np
from scipy.stats import truncnorm
from statsmodels.nonparametric.kernel_density import KDEMultivariate

from benchmarks.search_quality.counting_ones import Problem
from benchmarks.search_quality.reference import HpBandSter

NORMAL = NormalDist()


def _truncated_normal(low, high, loc, scale):
    low, high = NORMAL.cdf(low), NORMAL.cdf(high)
    return loc + scale * NORMAL.inv_cdf(low + (high - low) * np.random.random_sample())


def _density(kde, point):
    """A product of Gaussian kernels for numbers, and of Aitchison and Aitken's for choices."""
    if not hasattr(kde, "levels_seen"):
        kde.levels_seen = np.array([len(np.unique(column)) for column in kde.data.T])
        kde.is_number = np.array([kind == "c" for kind in kde.var_type])
    distances, widths = kde.data - point, kde.bw
    numbers = np.exp(-0.5 * (distances / widths) ** 2) / (widths * (2 * np.pi) ** 0.5)
    choices = np.where(distances == 0, 1 - widths, widths / (kde.levels_seen - 1))
    return np.where(kde.is_number, numbers, choices).prod(1).mean()


@contextmanager
def fast_densities():
    with (
        mock.patch.object(truncnorm, "rvs", _truncated_normal),
        mock.patch.object(KDEMultivariate, "pdf", _density),
    ):
        yield


def _proposals():
    """Long enough for the model to propose about ten of them."""
    search = HpBandSter(Problem(seed=0, spread=0), workers=1).run(until=50)
    return np.array([trial.point for trial in search.trials.values()])


def check():
    expected = _proposals()
    with fast_densities():
        found = _proposals()
    if not np.allclose(found, expected):
        sys.exit("With the fast densities, the model proposes other points than it does with the libraries'.")
