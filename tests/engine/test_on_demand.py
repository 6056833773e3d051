import numpy as np
import pytest

from minidet import InputError
from minidet.engine.backends import Target, cpu
from minidet.images.presets import fit
from minidet.kernels.records.heads import DflHead, GridHead, Query
from tests.kernels.layer_cases import RandomBuilder
from tests.kernels.picture_cases import picture_of

SIZE = (30, 41)


def branch(g, x, name, channels):
    return g.conv2d(g.conv(g.conv(x, f"{name}.0", 19, 3), f"{name}.one", 70, 3), f"{name}.last", channels)


def detector_graph(kind, spoil=0.0):
    g, outputs = RandomBuilder((3, *SIZE)), []
    for stride in (1, 2):
        x = g.conv(g.input, f"level{stride}", 24, 3, stride)
        if kind == "dfl":
            outputs.append(g.cat(branch(g, x, f"box{stride}", 64), branch(g, x, f"class{stride}", 5)))
        else:
            parts = [g.conv2d(x, f"box{stride}", 4), g.conv2d(x, f"object{stride}", 1)]
            outputs.append(g.cat(*parts, branch(g, x, f"class{stride}", 5)))
    g.nodes["box1.last" if kind == "dfl" else "class1.last"].op.filters.bias[0] += spoil
    return g.finish(outputs), tuple((DflHead if kind == "dfl" else GridHead)(5, (s, s)) for s in (1, 2))


def detect(program, heads, conf):
    program.poison()
    return program.detect(
        picture_of((*SIZE, 3)), fit("pil_imagenet", SIZE, SIZE).placement, Query(heads, conf, True), {}
    )


@pytest.mark.parametrize("kind", ["dfl", "grid"])
@pytest.mark.parametrize(("share", "sparse_levels"), [(1, 2), (0, 0)])
def test_cpu_branches_on_demand_give_the_dense_boxes(kind, share, sparse_levels, monkeypatch):
    (graph, heads), calls, real = detector_graph(kind), [], cpu.convolve_at
    monkeypatch.setattr(cpu, "most_cells", lambda _, pixels: share * pixels)
    monkeypatch.setattr(cpu, "convolve_at", lambda *arguments: calls.append(1) or real(*arguments))
    reference = Target("numpy").prepare(graph)
    conf = float(np.sort(detect(reference, heads, 0)[:, 4])[-400:-398].mean())
    program = Target("cpu", threads=2).prepare(graph)
    np.testing.assert_allclose(detect(program, heads, conf), detect(reference, heads, conf), rtol=1e-4, atol=1e-3)
    assert len(calls) == sparse_levels and not len(detect(program, heads, 1))


@pytest.mark.parametrize("kind", ["dfl", "grid"])
def test_a_branch_that_is_not_finite_fails_the_picture(kind, monkeypatch):
    graph, heads = detector_graph(kind, spoil=np.nan)
    monkeypatch.setattr(cpu, "most_cells", lambda _, pixels: pixels)
    with pytest.raises(InputError, match="not finite"):
        detect(Target("cpu").prepare(graph), heads, 0.1)
