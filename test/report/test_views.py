"""The plan's text, plot and page."""

import dataclasses
import html
import os
import pickle
import re
import shutil
import subprocess

import matplotlib
import pytest

from memory_saving_gradients._report.plan import Details, DevicePeaks, Plan
from memory_saving_gradients._report.tensors import TensorInfo, Timeline

HOSTILE = "</td><script>document.title='hacked'</script>$rows/op"


@pytest.fixture(scope="module")
def plan():
    rows = (TensorInfo("dense/MatMul", (512, 512), "float32", 2**20, "checkpoint"),)
    lines = [Timeline.of(name, range(3), [0, top, 0]) for name, top in (("a", 2**23), ("b", 2**21))]
    details = Details("memory", 0.3, 4096, rows, frozenset(), (), (), rows, tuple(lines), ())
    return Plan(2**21, 2**23, {"/cpu:0": DevicePeaks(2**21, 2**23)}, (), (), details)


def test_a_plan_is_frozen_and_holds_no_tensors(plan):
    assert pickle.loads(pickle.dumps(plan)) == plan
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.peak_bytes = 0


def test_the_plot_shows_both_peaks(plan):
    matplotlib.use("agg")
    peaks = sorted(max(line.get_ydata()) * 2**20 for line in plan.plot().axes[0].lines)
    assert peaks == [plan.peak_bytes, plan.plain_peak_bytes]


def test_the_notebook_view_is_the_page(plan, tmp_path):
    plan.save_html(tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text()
    assert html.unescape(re.search(r'srcdoc="(.*?)"', plan._repr_html_(), re.DOTALL)[1]) == page
    assert not re.search(r"https?:|src=|href=", page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="It needs Chromium.")
def test_in_a_browser_the_table_sorts_and_names_stay_text(plan, tmp_path):
    sizes = [2**20, 900, 10 * 2**10]
    rows = tuple(TensorInfo(HOSTILE, (size,), "uint8", size, "copy") for size in sizes)
    details = dataclasses.replace(plan._details, at_peak=rows, notes=(HOSTILE,))
    path = tmp_path / "plan.html"
    dataclasses.replace(plan, _details=details).save_html(path)
    with path.open("a") as page:
        page.write("<script>document.querySelector('th:last-child button').click()</script>")

    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'user'}", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert list(map(int, re.findall(r'data-value="(\d+)"', dom))) == sorted(sizes)
    assert "<title>Memory plan</title>" in dom and dom.count("<polyline") == 2
    assert dom.count(f"<td>{html.escape(HOSTILE[:-3], quote=False)}</td>") == 3
