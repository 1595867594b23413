"""Pairs of rows whose divergences would cancel, and their exact values."""

import decimal

import mpmath
import numpy as np
from reference import to_float64

CLASS_COUNT = 40


def make_ill_conditioned_pairs():
    base, noise = np.random.default_rng(0).normal(size=(2, CLASS_COUNT))
    first, second = np.eye(CLASS_COUNT)[:2]
    pairs = {
        "unrelated": (3 * noise, 3 * base),
        "close": (base + 1e-3 * noise, base),
        "close up to an offset": (base + 1e-2 * noise + 0.5, base),
        "both saturated": (base + noise + 30 * first, base + 30 * first),
        "student more saturated": (base + 60 * first, base + 25 * first),
        "teacher more saturated": (base + 25 * first, base + 60 * first),
        "only the teacher saturated": (noise, base + 30 * first),
        "only the student saturated": (noise + 200 * first, base),
        "saturated at different classes": (base + 30 * first, base + 30 * second),
        "both saturated, and the student suppresses a class": (
            base + 9 * first - 32 * second,
            base + 9 * first,
        ),
        "the teacher masks a class": (noise, base - 1e30 * first),
        "the student masks a rare class": (base - 1e30 * first, base - 9 * first),
        "both saturated, and the student masks a class": (
            base + 30 * first - 1e4 * second,
            base + 30 * first,
        ),
    }
    return {name: np.float32(pair) for name, pair in pairs.items()}


def compute_exact_kl_and_gradients(pair):
    with decimal.localcontext(prec=120):
        x, z = (np.array([decimal.Decimal(float(logit)) for logit in row]) for row in pair)
        log_p, log_q = (row - np.exp(row).sum().ln() for row in (x, z))
        p, q = np.exp(log_p), np.exp(log_q)
        value = (q * (log_q - log_p)).sum()
        return float(value), (p - q).astype(float), (q * (log_q - log_p - value)).astype(float)


def compute_exact_js(x, z, beta):
    with mpmath.workdps(60):
        p, q = (np.array([mpmath.exp(float(logit)) for logit in row]) for row in (x, z))
        p, q, beta = p / p.sum(), q / q.sum(), mpmath.mpf(float(beta))
        log_p, log_q = (
            np.array(list(map(mpmath.log, distribution / (beta * q + (1 - beta) * p))))
            for distribution in (p, q)
        )
        return float(beta * q @ log_q + (1 - beta) * p @ log_p), to_float64(
            (1 - beta) * p * (log_p - p @ log_p)
        )
