import html
import os
import re
import shutil
import subprocess

import pytest

from support.command import TIMEOUT, diloco
from support.made_up import MadeUpRun

NAME = """<script>alert(1)</script> <b>=SUM(A1) [bold] &lt; %{x} "é\""""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """One run is live, and the other has failed before its first step."""
    folder = tmp_path_factory.mktemp("report")
    live = MadeUpRun(folder / "live", name=NAME)
    live.train(30)
    live.kill("island-2", restart_in=1)
    live.record("eval", loss=1.2345, tokens=960)
    live.save()
    MadeUpRun(folder / "failed", "compression=int8", "train.tokens=99", name="<img src=x>").save("failed")
    result = diloco("report", folder / "live", folder / "failed")
    assert result.returncode == 0, result.stderr
    return folder / "live/report.html"


def cells(page):
    return [html.unescape(each) for each in re.findall("<td[^>]*>(.*?)</td>", page.rpartition("</style>\n</head>")[2])]


def test_it_compares_runs_and_keeps_their_names_as_text(page):
    found = cells(text := page.read_text())
    assert {NAME, "1.2345", "failed: as the test says", "island-2 lost (connection closed); 3 of 4 training"} <= set(
        found
    )
    assert "train.tokens 1200000 99" in " ".join(found)
    assert "compression.codec int4 int8" in " ".join(found)
    assert "the budgets differ" in text
    assert '<span style="color: #c9302c">■</span> down</span>' in text
    assert "<script>alert" not in text


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("chromium") and shutil.which("unshare")), reason="needs chromium and unshare")
def test_a_browser_draws_it_with_no_network_and_no_errors(page, tmp_path):
    isolated = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    # Inside that namespace it is root, for whom it has no sandbox.
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path}"]
    command = [*isolated, *browser, "--enable-logging=stderr", "--dump-dom", page.as_uri()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.stdout.count('class="plot-container plotly"') == 9
    assert [line for line in result.stderr.splitlines() if "CONSOLE" in line and "source: chrome" not in line] == []
    legends = re.findall(r'<text class="legendtext"[^>]*>(.*?)</text>', result.stdout)
    assert NAME in [html.unescape(each) for each in legends]
