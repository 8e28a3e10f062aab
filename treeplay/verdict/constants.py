"""This module lists every constant of the verdict, with its meaning and its origin.

The thresholds that users set are in `settings.VerdictOptions`. "Measured" means measured on the
unchanged launches of SGLang in tests/recorded, which `python -m benchmarks.verdict real` scores.

Before you change a constant or a rule, run benchmarks/verdict.py, and judge the change on runs that
did not suggest it.
"""

from typing import NamedTuple


class LaunchNoise(NamedTuple):
    """GPU time and host time vary between launches by these relative standard deviations."""

    gpu: float
    host: float


# The constants of the decision rule are choices, not measurements.
ALPHA = 0.01  # the probability of any false "regressed" or "improved", over all tests together
MAIN_ALPHA_SHARE = 0.5  # The main decode metric has the tightest threshold, so it gets half.
CONFIDENCE = 0.95  # the level of the confidence intervals
RULED_OUT_THRESHOLDS = 2.0  # "Unchanged" must rule out a loss of this many times the threshold.
MIN_BLAMED_SHARE = 0.25  # A factor that explains less than this share of a change is not blamed.
DRIFT_PENALTIES = 2.5  # A drift pays one penalty for each of its two levels, and half for its span.
MIN_PAIRS = 2  # One launch of each side does not show how much launches vary.
PLANNED_PAIRS = 5  # `ab` keeps half of alpha for the interim analysis at this many pairs.

# These constants are the prior for the noise between launches.
SAME_MACHINE = LaunchNoise(gpu=0.0025, host=0.2)  # measured
OTHER_MACHINE = LaunchNoise(gpu=0.012, host=0.35)  # measured, between different H200s
PRIOR_DEGREES = 30  # degrees of freedom, chosen to make the tails a little heavier than normal
# This SD between launches is added to the prior when one microbenchmark is judged alone. Measured:
# on some launches, a GPU runs one microbenchmark up to 3.7% faster than on others.
MICROBENCHMARK_SD = 0.01

# These constants say how much of a latency is host (CPU) time. A calibration measures the first
# two for its own server.
HOST_REQUEST_MS = 45.0  # Measured: a short cached prompt took from 19 to 70 ms.
HOST_MS_PER_PROMPT_TOKEN = 0.004  # Measured: SGLang tokenizes a token in 2 to 4 microseconds.
SCHEDULER_SHARE = 0.5  # Measured: this share of a request's host time blocks decoding.
HOST_BOUND_STEP_MS = 7.0  # Measured: a longer decode step hid the host's work; a shorter did not.
HOST_SHARE_OF_SHORT_STEP = 0.1  # Measured: such steps varied by 2%, a tenth of the host's 20%.

# These constants are the prior for rare events, whose rate a run without any cannot measure. They
# are choices. A rare event is a bad request, a prompt lost from the cache, a second without tokens,
# or a request that crosses a quantile.
RARE_EVENT_SD = 0.5  # the standard deviation of the number of rare events between launches
FREEZE_SD_S = 0.1  # the same, for the time that a healthy server freezes during a calibration
TOLERATED_LAUNCH_FAILURE_RATE = 0.1  # the share of a healthy build's launches that may fail

# The cluster bootstrap uses the customary sizes.
REPLICATES = 400
TIME_SPANS = 20
MIN_SAMPLES = 5  # Fewer session trees, launches or nights say little about how much they vary.
