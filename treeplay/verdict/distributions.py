"""This module wraps scipy's distributions.

Each function imports scipy when it is called, because a plain run needs none of them.
"""


def t_p_value(t: float, degrees: float) -> float:
    """Return the two-sided p-value of Student's t."""
    from scipy.special import stdtr

    return float(2 * stdtr(degrees, -abs(t)))


def t_quantile(alpha: float, degrees: float) -> float:
    """Return the two-sided critical value of Student's t."""
    from scipy.special import stdtrit

    return float(-stdtrit(degrees, alpha / 2))


def chi_squared_quantile(upper_tail: float, degrees: float) -> float:
    """Return the value that a chi-squared variable exceeds with the probability `upper_tail`."""
    from scipy.special import chdtri

    return float(chdtri(degrees, upper_tail))


def binomial_p_value(events: int, trials: int, rate: float) -> float:
    """Return the probability of at least `events` events in `trials` trials."""
    from scipy.special import bdtrc

    return float(bdtrc(events - 1, trials, rate))
