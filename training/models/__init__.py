"""The paper models, under the names and options that the engine gives them."""

from collections.abc import Callable

from training.models.airport import Airport
from training.models.blocks import Detector
from training.models.catenary import Catenary
from training.models.fastener import Fastener
from training.models.guide import Guide
from training.models.runway import Runway

MODELS: dict[str, Callable[..., Detector]] = {
    "yolov3tiny_fastener": Fastener,
    "yolov4tiny_catenary": Catenary,
    "yolov3_dw_airport": Airport,
    "iyolox_runway": Runway,
    "ce_yolox_guide": Guide,
}
