"""A Gaussian process over configs, with a Matérn 3/2 kernel and a length scale for each feature."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import minimize
from scipy.special import ndtr

from tuner.space.domain import Floats

# Priors on the logarithms of the inverse length scales, the signal's variance and the noise's.
_PRIOR_MEANS = (-0.3, 0.0, -5.0)
_PRIOR_SPREADS = (0.6, 1.0, 1.5)
# Where earlier searches supply features, some are of no use, so the scales must be free to differ.
_LOOSE_SPREADS = (1.0, 1.0, 1.5)
_JITTER = 1e-5
_LARGE_MODEL_TRIALS = 100


def _matern(a: NDArray[Any], b: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the correlations, and the exponential factor that their gradient needs."""
    # In place, because new arrays of this size cost more than the arithmetic.
    distance = -6 * a @ b.T
    distance += 3 * (a * a).sum(axis=1)[:, None]
    distance += 3 * (b * b).sum(axis=1)
    np.sqrt(np.maximum(distance, 0, out=distance), out=distance)
    decay = np.negative(distance)
    np.exp(decay, out=decay)
    distance += 1
    return np.multiply(distance, decay, out=distance), decay


def _whitener(covariance: Floats) -> Floats:
    lower = cholesky(covariance, lower=True, check_finite=False)
    return solve_triangular(lower, np.eye(len(lower)), lower=True, check_finite=False)


class GaussianProcess:
    """Models standardised `targets` as a linear function of `trend` plus a smooth remainder.

    The trend's coefficients have a standard normal prior.
    """

    def __init__(
        self,
        points: Floats,
        trend: Floats,
        targets: Floats,
        settings: Floats | None,
        refit: bool,
        loose: bool = False,
    ) -> None:
        self._points, self._trend, self._targets = points, trend, targets
        counts = (points.shape[1], 1, 1)
        spreads = _LOOSE_SPREADS if loose else _PRIOR_SPREADS
        self._prior = np.repeat(_PRIOR_MEANS, counts), np.repeat(spreads, counts)
        self.settings: Floats = self._prior[0] if settings is None else settings
        if refit:
            # A few more trials move the settings of a large model little, and its steps are costly.
            is_settled = settings is not None and len(points) > _LARGE_MODEL_TRIALS
            limits = [(-5.0, 3.0)] * (points.shape[1] + 1) + [(-10.0, 1.0)]
            self.settings = minimize(
                self._loss,
                self.settings,
                jac=True,
                method="L-BFGS-B",
                bounds=limits,
                options={"maxiter": 4 if is_settled else 15},
            ).x
        self._scales = np.exp(self.settings[:-2])
        self._signal, self.noise = (float(value) for value in np.exp(self.settings[-2:]))
        own = self.covariance(points, trend, points, trend, np.float64)
        self._whitener = _whitener(own + (self.noise + _JITTER) * np.eye(len(points)))
        self._weights = self._whitener.T @ (self._whitener @ targets)

    def _loss(self, settings: Floats) -> tuple[float, Floats]:
        """The negative log posterior of the settings, and its gradient."""
        scaled = self._points * np.exp(settings[:-2])
        signal, noise = np.exp(settings[-2:])
        correlation, decay = _matern(scaled, scaled)
        fixed = self._trend @ self._trend.T + (noise + _JITTER) * np.eye(len(scaled))
        whitener = _whitener(signal * correlation + fixed)
        inverse = whitener.T @ whitener
        weights = inverse @ self._targets
        slope = inverse - np.outer(weights, weights)
        pull = -3 * signal * slope * decay
        gradient = np.r_[
            pull.sum(axis=1) @ scaled**2 - (pull @ scaled * scaled).sum(axis=0),
            signal * (slope * correlation).sum() / 2,
            noise * np.trace(slope) / 2,
        ]
        departure = (settings - self._prior[0]) / self._prior[1]
        loss = (self._targets @ weights + departure @ departure) / 2 - np.log(
            np.diag(whitener)
        ).sum()
        return float(loss), gradient + departure / self._prior[1]

    def covariance(
        self, a: Floats, a_trend: Floats, b: Floats, b_trend: Floats, dtype: type = np.float32
    ) -> NDArray[Any]:
        smooth = _matern((a * self._scales).astype(dtype), (b * self._scales).astype(dtype))[0]
        return np.asarray(self._signal * smooth + a_trend.astype(dtype) @ b_trend.T.astype(dtype))

    def mean(self, points: Floats, trend: Floats) -> Floats:
        return np.asarray(self._weights @ self.covariance(self._points, self._trend, points, trend))

    def explained(self) -> float:
        """The share of the targets' variance that is predicted when each is left out in turn."""
        errors = self._weights / (self._whitener**2).sum(axis=0)
        return float(1 - np.mean(errors**2) / max(float(self._targets.var()), 1e-12))

    def posterior(self, points: Floats, trend: Floats) -> "Posterior":
        across = self.covariance(self._points, self._trend, points, trend)
        whitened = self._whitener.astype(np.float32) @ across
        variance = self._signal + (trend**2).sum(axis=1) - (whitened**2).sum(axis=0)
        return Posterior(self, points, trend, self._weights @ across, variance, whitened)


class Posterior:
    """The predicted mean and variance for a fixed set of candidates."""

    def __init__(
        self,
        process: GaussianProcess,
        points: Floats,
        trend: Floats,
        mean: Floats,
        variance: Floats,
        whitened: NDArray[Any],
    ) -> None:
        self._process, self._points, self._trend = process, points, trend
        self.mean, self._variance, self._whitened = mean, variance, whitened
        self._assumed = np.empty((0, len(points)))

    def assume_measured(self, index: int) -> None:
        """Lowers the variance as if this candidate were measured, so that a batch spreads out."""
        point, trend = self._points[[index]], self._trend[[index]]
        shared = self._process.covariance(point, trend, self._points, self._trend)[0]
        shared -= (
            self._whitened[:, index] @ self._whitened + self._assumed[:, index] @ self._assumed
        )
        step = shared / np.sqrt(max(self._variance[index], 0) + self._process.noise + 1e-3)
        self._assumed = np.vstack([self._assumed, step])
        self._variance = self._variance - step**2

    def expected_improvement(self, level: Floats, boldness: float) -> Floats:
        """The expected excess over `level`, with the spread widened by `boldness`."""
        spread = boldness * np.sqrt(np.maximum(self._variance, 1e-6))
        z = (self.mean - level) / spread
        return np.asarray(spread * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi)))
