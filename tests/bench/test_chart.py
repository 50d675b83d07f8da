import itertools
import json
import math

import pytest

from fp4kit.bench import suites
from fp4kit.bench.cases import cases_of
from fp4kit.bench.reports import chart, curves


def document(*, without=(), tokens=()):
    """Our speed-ups are 2 and 8 in turn from layer to layer, so their geometric mean is 4."""
    cases = []
    for case in cases_of(suites.LLAMA_FORMATS, tokens):
        ours = 8 if case.n == 4096 else 2
        times = {"fp4kit": ours, "cublas": 16, "humming": ours * 1.01, "floor": 1}
        cases.append(vars(case) | {f"{name}_us": us for name, us in times.items() if name not in without})
    return {"device": "Some $GPU$ (sm_90, CUDA 13.0)", "humming": "0.1", "cases": cases}


def test_a_point_is_the_geometric_mean_over_all_layers_or_a_gap():
    results = document()
    del results["cases"][1]["humming_us"]
    nvfp4, mxfp4 = curves.of(results).panels
    assert (nvfp4.format, mxfp4.format, nvfp4.tokens) == ("nvfp4", "mxfp4", [1, 16, 64, 256, 4096])
    assert nvfp4.speedups["fp4kit"] == pytest.approx([4] * 5)
    assert [math.isnan(value) for value in nvfp4.speedups["humming"]] == [False, True, False, False, False]


@pytest.mark.parametrize(
    ("without", "baseline"),
    [
        (["humming", "floor"], "cublas"),
        (["fp4kit", "humming", "floor"], "cublas"),
        (["cublas"], "humming"),
        (["cublas", "humming"], "floor"),
    ],
)
def test_missing_implementations_are_left_out(without, baseline, tmp_path):
    found = curves.of(document(without=without))
    assert found.baseline == baseline
    assert found.panels[0].speedups.keys().isdisjoint(without)
    chart.write(tmp_path / "chart.PNG", found)
    assert (tmp_path / "chart.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("tokens", [(), [7], suites.LAYER_TOKENS[suites.Suite.SWEEP]])
def test_lines_are_named_and_no_label_covers_another(tokens):
    figure = chart.draw(curves.of(document(tokens=tokens)))
    figure.draw_without_rendering()
    assert any(text.get_text().startswith("Some $GPU$  ") for text in figure.texts)
    for axes in figure.axes:
        assert {"fp4kit", "Humming", "cuBLAS", "Time floor"} <= {text.get_text() for text in axes.texts}
        boxes = [text.get_window_extent() for text in (*axes.texts, *axes.get_xticklabels())]
        assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def with_fp8(results):
    for case in cases_of(suites.LLAMA_FP8_FORMATS):
        figures = {"cublas_us": 16, "floor_us": 0.5, "fp4kit_us": 2, "fp4kit_error": case.m / 1e5}
        if case.format == "mxfp4":
            figures |= {"humming_w4a8_us": 4, "humming_w4a8_error": 0.027}
        results["cases"].append(vars(case) | figures)
    return results


def test_fp8_lines_have_their_own_tokens_and_give_their_errors():
    found = curves.of(with_fp8(document()))
    nvfp4, mxfp4 = found.panels
    assert nvfp4.speedups == curves.of(document()).panels[0].speedups
    assert list(nvfp4.fp8_lines) == ["fp4kit"]
    assert mxfp4.fp8_lines["fp4kit"].tokens == [256, 1024, 4096]
    assert mxfp4.fp8_lines["fp4kit"].speedups == pytest.approx([8] * 3)
    figure = chart.draw(found)
    figure.draw_without_rendering()
    axes = figure.axes[1]
    legend = [text.get_text() for text in axes.get_legend().texts]
    assert legend == ["fp4kit in FP8, 4.1% error", "Humming in FP8, 2.7% error"]
    assert [text.get_text() for text in axes.texts].count("8.00") == 3


def test_fp8_lines_are_not_drawn_over_a_floor_of_their_own():
    found = curves.of(with_fp8(document(without=["cublas", "humming"])))
    assert not any(panel.fp8_lines for panel in found.panels)


def with_case(**changes):
    results = document()
    results["cases"][0] |= changes
    return json.dumps(results).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a file of results"),
        (b"\x89PNG", "is not a file of results"),
        (b"[1]", "is not a file of results"),
        (b'{"device": "a", "cases": [1]}', "is not a file of results"),
        (with_case(m="1"), "is not a file of results"),
        (with_case(fp4kit_us=0), "is not a file of results"),
        (with_case(floor_us=math.nan), "is not a file of results"),
        (with_case(suite="llama-fp8", fp4kit_error="3%"), "is not a file of results"),
        (b'{"device": "a", "cases": [{"suite": "gemv"}]}', "neither of the suites llama and llama-mxfp4"),
        (json.dumps(document(without=["cublas", "humming", "floor"])).encode(), "no time of a baseline"),
    ],
    ids=itertools.count(),
)
def test_a_file_with_nothing_to_draw_is_refused(content, message, tmp_path):
    path = tmp_path / "results.json"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        curves.load(path)
