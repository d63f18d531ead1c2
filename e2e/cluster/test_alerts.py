"""The chart's alert rules, and its objects for the Prometheus operator. These need no cluster."""

import os
import re
import shutil
from pathlib import Path

import pytest
from kit.cluster.install import CHART
from kit.commands import output
from kit.paths import ROOT

CASES = sorted(Path(__file__).with_name("alerts").glob("*.yaml"))
RULES = Path(CHART, "monitoring/alerts.yaml").read_text()
needs_promtool = pytest.mark.skipif(
    not shutil.which("promtool") and not os.environ.get("CI"), reason="it needs promtool"
)


def render(part):
    settings = f"--set=monitoring.{part}.enabled=true,monitoring.{part}.labels.release=mine"
    rendered = output("helm", "template", CHART, "--kube-version=1.34.0", settings)
    return "".join(text for text in rendered.split("---\n") if "release: mine" in text)


@needs_promtool
def test_the_rules_pass_their_unit_tests():
    output("promtool", "test", "rules", *CASES)


def test_every_alert_is_tested_and_documented():
    alerts = set(re.findall(r"alert: (\w+)", RULES))
    fired = re.findall(r"alertname: (\w+)\n.*\n *exp_alerts:", "".join(case.read_text() for case in CASES))
    documented = re.findall(r"`(Gpuslice\w+)`", (ROOT / "docs/metrics.md").read_text())
    assert alerts == set(fired) == set(documented)


def test_the_operator_gets_the_same_rules():
    spec = render("rules").partition("\nspec:\n")[2]
    assert re.sub(r"(?m)^  ", "", spec).strip() == RULES.strip()


def test_the_operator_honours_the_plugins_labels_and_not_a_sidecars():
    honoured = re.findall(r"port: (\w+)\n.*\n *honorLabels: (\w+)", render("podMonitor"))
    assert honoured == [("metrics", "true"), ("gpuslice", "false")]
