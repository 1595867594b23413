"""Fast, exact loss functions for JAX, and a compiled training loop."""

from jaxloss._api.checks import InvalidValueError
from jaxloss._losses.auxiliary import Aux
from jaxloss._losses.binary_classification import binary_cross_entropy, sigmoid_cross_entropy, sigmoid_focal
from jaxloss._losses.charl import nn_cross_entropy_loss, nn_mse_loss
from jaxloss._losses.classification import linear_cross_entropy, softmax_cross_entropy, softmax_focal
from jaxloss._losses.contrastive import cosine_distance, info_nce, triplet
from jaxloss._losses.ctc import ctc
from jaxloss._losses.divergence import (
    js_divergence,
    kl_divergence,
    linear_js_divergence,
    linear_kl_divergence,
    softmax_entropy,
)
from jaxloss._losses.likelihood import gaussian_nll, poisson_nll
from jaxloss._losses.margin import hinge, svm_cost, zero_one
from jaxloss._losses.probabilities import cross_entropy
from jaxloss._losses.regression import huber, log_cosh, mae, mse, pinball
from jaxloss._losses.segmentation import dice
from jaxloss._losses.token_loss import Token, linear_token_loss
from jaxloss._ops.table_loading import load_tuning
from jaxloss._train.loop import train
from jaxloss._train.result import DivergenceError, LoopState, TrainingInterrupted, TrainResult
from jaxloss._train.weighting import Weighted

__version__ = "0.1.0"
__all__ = [
    "Aux",
    "DivergenceError",
    "InvalidValueError",
    "LoopState",
    "Token",
    "TrainResult",
    "TrainingInterrupted",
    "Weighted",
    "binary_cross_entropy",
    "cosine_distance",
    "cross_entropy",
    "ctc",
    "dice",
    "gaussian_nll",
    "hinge",
    "huber",
    "info_nce",
    "js_divergence",
    "kl_divergence",
    "linear_cross_entropy",
    "linear_js_divergence",
    "linear_kl_divergence",
    "linear_token_loss",
    "load_tuning",
    "log_cosh",
    "mae",
    "mse",
    "nn_cross_entropy_loss",
    "nn_mse_loss",
    "pinball",
    "poisson_nll",
    "sigmoid_cross_entropy",
    "sigmoid_focal",
    "softmax_cross_entropy",
    "softmax_entropy",
    "softmax_focal",
    "svm_cost",
    "train",
    "triplet",
    "zero_one",
]
