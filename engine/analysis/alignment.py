"""Linear centred kernel alignment (CKA; Kornblith et al., 2019) between extractors, layer by layer.

It is the minibatch form of Nguyen, Raghu and Kornblith (2021). With K = XXᵀ and L = YYᵀ on a batch,

    CKA = Σ HSIC(K, L) / √(Σ HSIC(K, K) · Σ HSIC(L, L)),   each sum over the batches.

HSIC is the unbiased estimator. The biased one nears 1 for any two layers with far more units than there
are images, as every shallow layer has.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from cpns.engine.models.backbones import Extractor

SMALLEST_BATCH = 4  # HSIC divides by n − 3


@torch.no_grad()
def layer_alignment(extractors: Sequence[Extractor], batches: Iterable[Tensor]) -> Tensor:
    """Return CKA as float64 [layers, extractors, extractors]. It is NaN for a constant layer."""
    sums = []
    for images in batches:
        kernels = [
            torch.stack(list(map(_centred_kernel, _layer_outputs(each, images)))) for each in extractors
        ]
        stacked, count = torch.stack(kernels), len(images)  # [extractors, layers, n, n]
        sums.append(torch.einsum("alij,blij->lab", stacked, stacked) / (count * (count - 3)))
    hsic = torch.stack(sums).sum(0).cpu()
    norms = hsic.diagonal(dim1=1, dim2=2).sqrt()
    return hsic / (norms[:, :, None] * norms[:, None, :])


def _layer_outputs(extractor: Extractor, images: Tensor) -> Iterator[Tensor]:
    """Yield each layer's output. A layer is a module with weights and the weightless ones after it."""
    output = images
    for index, module in enumerate(extractor.layers):
        if index and next(module.parameters(), None) is not None:
            yield output
        output = module(output)
    yield output


def _centred_kernel(activations: Tensor) -> Tensor:
    """Return the U-centred Gram matrix. The inner product of two of them is n(n − 3) · HSIC."""
    rows, count = activations.flatten(1), len(activations)
    rows = rows - rows[0]  # a shift changes nothing but the rounding, and makes a constant layer exactly 0
    gram = (rows @ rows.T).double().fill_diagonal_(0)
    means = gram.sum(0) / (count - 2)
    return (gram - means - means[:, None] + means.sum() / (count - 1)).fill_diagonal_(0)
