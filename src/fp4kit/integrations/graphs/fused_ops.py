"""The functions that `rewrites` puts into a trace. They use only torch's own operators."""

import torch
import torch.nn.functional as F

# On these generations of NVIDIA's GPUs, torch prefers cuDNN's attention to its other kernels.
_PREFERS_CUDNN = 9, 10


def rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps).contiguous()


def rotation_matrix(cos: torch.Tensor, sin: torch.Tensor, size: int) -> torch.Tensor:
    """Rotates the rows of the identity. All layers share the result, and then rotate in one launch."""
    if cos.shape[-1] != size:
        cos, sin = torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)
    identity = torch.eye(size, dtype=cos.dtype, device=cos.device)
    first, second = identity.chunk(2, -1)
    return identity * cos[:, 0] + torch.cat((-second, first), -1) * sin[:, 0]


def rotate(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return torch.bmm(x.squeeze(2), matrix.expand(len(x), -1, -1)).unsqueeze(2)


def additive_mask(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """torch's attention would make this conversion again in each layer."""
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill(~mask, -torch.inf)


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """Attention of queries that all have the same mask, and that may share their keys in groups.

    Of torch's kernels that take a mask, only cuDNN's divides a single query's keys among the SMs. With 8192
    keys on an H100 it takes 13 us, two matmuls take 25 us, and torch's next choice takes 320 us.
    """
    (batch, heads, keys, size), shape = k.shape, (*q.shape[:-1], v.shape[-1])
    single = q.reshape(batch, -1, 1, size)
    if _takes_cudnn(single, k, v, mask):
        result = F.scaled_dot_product_attention(single, k, v, mask, scale=scale, enable_gqa=True)
        return result.reshape(shape).contiguous()
    grouped, transposed = q.reshape(batch * heads, -1, size), k.flatten(0, 1).mT
    # The scores stay in float32, as they do inside the fused kernels.
    if q.is_cuda and q.dtype != torch.float32 and torch.version.hip is None:
        scores = torch.bmm(grouped, transposed, torch.float32)
    else:
        scores = torch.bmm(grouped.float(), transposed.float())
    scores = torch.add(
        mask, scores.view(batch, heads, -1, keys), alpha=size**-0.5 if scale is None else scale
    )
    return (scores.softmax(-1).to(v.dtype) @ v).view(shape)


def grouped_matmul(a: torch.Tensor, b: torch.Tensor, is_transposed: bool) -> torch.Tensor:
    """Multiplies each group of a's heads by the one head of b that the group shares."""
    grouped = a.reshape(*b.shape[:2], -1, a.shape[-1])
    return (grouped @ (b.mT if is_transposed else b)).view(*a.shape[:-1], -1)


def _takes_cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> bool:
    if (
        not q.is_cuda
        or torch.version.hip
        or torch.cuda.get_device_capability(q.device)[0] not in _PREFERS_CUDNN
    ):
        return False
    cuda = torch.backends.cuda
    return cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, mask, 0.0, False, True))
