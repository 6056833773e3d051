import json

import pytest

from minidet.commands import main
from minidet.engine.backends.cpu import CpuProgram
from tests.loading.onnx.graphs import Sketch
from tests.loading.onnx.networks import export_once, small
from tests.twins import noise


def test_profile(tmp_path, capsys):
    files = ["--trace", f"{tmp_path}/trace.json", "--roofline", f"{tmp_path}/roof.png"]
    assert main(["profile", "--model", "yolov4tiny_catenary", "--runs", "2", "--ablation", "--json", *files]) == 0
    report = json.loads(capsys.readouterr().out)
    assert sum(step["macs"] for step in report["steps"]) == report["total"]["macs"] == pytest.approx(6.11e9, 0.02)
    assert sum(module["share"] for module in report["modules"]) == pytest.approx(1)
    assert report["variants"][0]["params"] == 12_997_278 and (tmp_path / "roof.png").stat().st_size > 5000
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) > 2 * 40
    assert main(["profile", "--model", "yolox-nano", "--runs", "1", "--imgsz", "64", "--device", "numpy"]) == 0
    assert "dark2" in capsys.readouterr().out


def test_totals_are_the_networks_own_on_every_device(capsys):
    totals = []
    for device in ("cpu", "numpy"):
        assert main(f"profile --model yolov5n --runs 1 --imgsz 64 --device {device} --json".split()) == 0
        total = json.loads(capsys.readouterr().out)["total"]
        totals.append((total["params"], total["macs"]))
    assert totals[0] == totals[1]


def test_what_was_not_measured_is_not_printed(tmp_path, monkeypatch, capsys):
    s = Sketch()
    path = s.save(tmp_path / "net.onnx", s.Relu("x"))  # gives no boxes, so no frame is timed
    monkeypatch.setattr("minidet.analysis.profiling.peak_memory_mb", lambda: None)  # as on Windows
    assert main(["profile", "--model", str(path), "--runs", "1"]) == 0
    text = capsys.readouterr().out
    assert "to prepare" in text and "Per frame" not in text and "memory" not in text


def test_a_file_shows_modules_and_general_nodes_within_120_columns(tmp_path, capsys):
    path = export_once(small("DySample"), noise(1, 3, 32, 48), "DySample", tmp_path, "dynamo")
    (trace := tmp_path / "trace.json").write_text("mine")
    capsys.readouterr()
    assert main(["profile", "--model", str(path), "--runs", "1", "--trace", str(trace)]) == 0
    text = capsys.readouterr().out
    assert "stem.act" in text and "general: " in text and "General nodes" in text and "node_" not in text
    assert "mine" in [file.read_text() for file in tmp_path.rglob("trace.json")]
    assert main(["profile", "--model", "iyolox_runway", "--runs", "1", "--imgsz", "320"]) == 0
    assert max(map(len, (text + capsys.readouterr().out).splitlines())) <= 120


@pytest.mark.parametrize("always", [False, True])
def test_a_collapsed_reading_gives_no_absurd_rate(always, monkeypatch, capsys):
    """On a busy host one step may be charged with the time of the next."""
    time_steps, calls = CpuProgram.time_steps, []

    def collapsing(program):
        calls.append(seconds := time_steps(program))
        if len(seconds) > 1 and (always or len(calls) % 3):
            seconds[1:3] = seconds[1] + seconds[2], 1e-9
        return seconds

    monkeypatch.setattr(CpuProgram, "time_steps", collapsing)
    assert main(["profile", "--model", "yolov4-tiny", "--runs", "3", "--imgsz", "160", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    rate = report["steps"][2]["gflops"]
    assert rate is None if always else rate < 10 * report["ceiling"]["gflops"]
