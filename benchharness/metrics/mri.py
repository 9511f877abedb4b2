"""The structural similarity of reconstructed images (Wang et al. 2004)."""

import jax

from benchharness import losses
from benchharness.metrics.protocol import Bundle
from benchharness.params.paths import Tree
from benchharness.registry import metrics

_WINDOW = 7
_C1, _C2 = 0.01**2, 0.03**2


@metrics.register("mri_metrics")
def mri_metrics(outputs: jax.Array, targets: Tree) -> Bundle:
    """`pixel_absolute_error`, and `ssim` on the scan's own scale, with its maximum as the range."""
    losses.require_keys("mri_metrics", "targets", targets, ("image", "mean", "std", "max"))
    mean, std = (targets[key][:, None, None, None] for key in ("mean", "std"))
    images = losses.dense_targets(targets["image"], outputs), targets["image"]
    x, y = ((image * std + mean) / targets["max"][:, None, None, None] for image in images)
    return {
        "pixel_absolute_error": losses.pixel_absolute_error(outputs, targets),
        "ssim": _ssim(x, y),
    }


def _ssim(x_BxHxWxC: jax.Array, y_BxHxWxC: jax.Array) -> jax.Array:
    """For a range of 1, over the windows that lie inside the image, with sample covariances."""
    x, y = x_BxHxWxC, y_BxHxWxC
    mean_x, mean_y, squares, product = map(_window_means, (x, y, x * x + y * y, x * y))
    unbiased, of_means = _WINDOW**2 / (_WINDOW**2 - 1), mean_x**2 + mean_y**2
    variances, covariance = unbiased * (squares - of_means), unbiased * (product - mean_x * mean_y)
    luminance = (2 * mean_x * mean_y + _C1) / (of_means + _C1)
    return (luminance * (2 * covariance + _C2) / (variances + _C2)).mean((1, 2, 3))


def _window_means(x_BxHxWxC: jax.Array) -> jax.Array:
    """Sums, since a GPU would round a convolution's operands to TF32."""
    for window in ((1, _WINDOW, 1, 1), (1, 1, _WINDOW, 1)):
        x_BxHxWxC = jax.lax.reduce_window(x_BxHxWxC, 0.0, jax.lax.add, window, (1,) * 4, "VALID")
    return x_BxHxWxC / _WINDOW**2
