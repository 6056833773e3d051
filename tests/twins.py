"""PyTorch modules with well-conditioned random weights, to serve as oracles."""

import torch

from training.models import MODELS

PAPERS = list(MODELS)
VARIANTS = [
    *((name, {}) for name in PAPERS),
    ("yolov4tiny_catenary", {"multi_branch": False, "nc": 1}),
    ("yolov3_dw_airport", {"backbone": "darknet53_dw"}),
    ("iyolox_runway", {"gc": False, "bifpn": False, "asff": False}),
    ("iyolox_runway", {"bifpn": False, "asff": False, "nc": 11}),
    ("iyolox_runway", {"asff": False, "width": 0.25, "depth": 0.67}),
    ("ce_yolox_guide", {"gam": None}),
    ("ce_yolox_guide", {"gam": "before", "ce_neck": False}),
    ("ce_yolox_guide", {"groups": 4, "shuffle": True, "channel_sigmoid": False}),
]


@torch.no_grad()
def randomised(module, *inputs):
    """Every convolution's output is near unit size on these inputs, and some variances are tiny."""
    torch.manual_seed(0)
    hooks = []

    def rescale(layer, _, y):
        spread = y.std() if y.numel() > 8 else 1
        layer.weight /= spread
        return y / spread

    for part in module.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.running_mean.normal_(0, 0.2)
            part.running_var.uniform_(0.5, 2)[3::8] = 1e-4
            part.weight.uniform_(0.7, 1.1).mul_((part.running_var + part.eps).sqrt())
            part.bias.normal_(0, 0.3)
        elif isinstance(part, torch.nn.Conv2d | torch.nn.Linear):
            hooks.append(part.register_forward_hook(rescale))
        else:
            for values in part.parameters(recurse=False):
                values.uniform_(0.5, 1.5)
    module.eval()(*inputs)
    for hook in hooks:
        hook.remove()
    return module.requires_grad_(False)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def twin(name, **options):
    torch.manual_seed(0)
    return randomised(MODELS[name](**options), noise(1, 3, 96, 96))
