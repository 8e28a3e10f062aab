"""scipy's distributions. It is imported at the first call, since a plain run needs none of them."""


def t_p_value(t: float, degrees: float) -> float:
    """Return the two-sided p-value of Student's t."""
    from scipy.special import stdtr

    return float(2 * stdtr(degrees, -abs(t)))


def t_quantile(alpha: float, degrees: float) -> float:
    """Return the two-sided critical value of Student's t."""
    from scipy.special import stdtrit

    return float(-stdtrit(degrees, alpha / 2))


def chi_squared_quantile(above: float, degrees: float) -> float:
    """Return the value that chi-squared exceeds with this chance."""
    from scipy.special import chdtri

    return float(chdtri(degrees, above))


def binomial_p_value(events: int, trials: int, rate: float) -> float:
    """Return the chance of at least so many events."""
    from scipy.special import bdtrc

    return float(bdtrc(events - 1, trials, rate))
