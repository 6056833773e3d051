"""The paper models, under the names and options that the engine gives them."""

from collections.abc import Callable

from training.models.blocks import Detector
from training.models.fastener import Fastener

MODELS: dict[str, Callable[..., Detector]] = {
    "yolov3tiny_fastener": Fastener,
}
