"""`kernels` and `weights_io` install inside `minidet`: at the top level, the first would replace another package."""

from setuptools import setup

setup(
    packages=[
        "minidet",
        *(
            f"minidet.{name}"
            for name in (
                "backends",
                "commands",
                "models",
                "onnx_import",
                "outputs",
                "evaluation",
                "weights_io",
                "kernels",
            )
        ),
        *(f"minidet.kernels.{name}" for name in ("reference", "cpu", "cuda")),
    ],
    package_dir={"minidet.kernels": "kernels", "minidet.weights_io": "weights_io"},
    package_data={"minidet": ["py.typed", "weights/*", "fonts/*"], "minidet.kernels.cuda": ["*.cu", "*.cuh"]},
)
