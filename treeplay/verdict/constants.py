"""Every constant of the verdict, with its meaning and its origin.

The users' thresholds are in `settings.VerdictOptions`. "Measured" means on unchanged launches of
SGLang in tests/recorded; docs/measurements.md has the figures.
"""

from typing import NamedTuple


class LaunchNoise(NamedTuple):
    """Standard deviations between two launches' speeds, each as a share of its own part."""

    gpu: float
    host: float


# The decision rule. These are choices.
ALPHA = 0.01  # the chance of any false "regressed" or "improved", over all that is tested
TOKEN_TIME_ALPHA_SHARE = 0.5  # the time of a token has the tightest threshold, so it gets half
CONFIDENCE = 0.95  # of the intervals
RULED_OUT = 2.0  # "unchanged" must rule out a loss of this many thresholds
MINOR_SHARE = 0.25  # a factor that explains less than this share of a change is not blamed
DRIFT_PENALTIES = 2.5  # a level costs one penalty; a drift has two levels, and half for its length
FEWEST_PAIRS = 2  # one launch of each side says nothing of how launches differ
PLANNED_PAIRS = 5  # `ab` keeps half of alpha for its look at this many pairs of launches

# The prior of the noise between launches.
SAME_MACHINE = LaunchNoise(gpu=0.0025, host=0.2)  # measured
OTHER_MACHINE = LaunchNoise(gpu=0.012, host=0.35)  # measured, between H200s
PRIOR_DEGREES = 30  # of freedom; a choice, which makes its tails a little heavier than normal
CELL_SD = 0.01  # measured: a GPU may run most repeats of one cell up to 3.7% faster

# The host's part of a figure. A calibration measures the first two for its own server.
HOST_REQUEST_MS = 45.0  # measured: a short cached prompt took from 19 to 70 ms
HOST_MS_A_PROMPT_TOKEN = 0.004  # measured: SGLang tokenizes a token in 2 to 4 microseconds
SCHEDULER_SHARE = 0.5  # measured: this much of the host's time for a request holds up decoding
HOST_BOUND_STEP_MS = 7.0  # measured: a longer step hid the host's work, and a shorter one did not
HOST_SHARE_OF_SHORT_STEP = 0.1  # measured: such steps varied by 2%, a tenth of the host's 20%

# The prior of rare events, which a run without any cannot measure. These are choices.
# Each of the first two is a standard deviation between launches.
STRAY_EVENTS = 0.5  # bad requests, lost prompts, silent seconds, or requests that cross a quantile
STRAY_PAUSE_S = 0.1  # the time for which a healthy server stands still in a calibration
STRAY_LAUNCH_FAILURES = 0.1  # the share of a healthy build's launches that may fail

# The cluster bootstrap. These are the usual sizes.
REPLICATES = 400
TIME_SPANS = 20
FEWEST_CLUSTERS = 5  # fewer session trees, launches or nights say little of how they vary
