"""Kueue never admits a job that asks for a resource which its ClusterQueue does not cover."""

import re
from pathlib import Path

import yaml

PROJECT = Path(__file__).parents[2]


def amount(quantity):
    return int(str(quantity).removesuffix("Gi"))


def test_the_documented_queue_has_quota_for_all_that_the_manifests_request():
    job = yaml.safe_load((PROJECT / "k8s/base/job.yaml").read_text())["spec"]
    resources = job["template"]["spec"]["containers"][0]["resources"]
    requested = resources["requests"] | resources["limits"]
    for overlay in PROJECT.glob("k8s/overlays/*/kustomization.yaml"):
        added = re.findall(r"/resources/(?:limits|requests)/(\S+), value: (\w+)", overlay.read_text())
        requested |= {name.replace("~1", "/"): value for name, value in added}
    assert "rdma/ib" in requested

    blocks = re.findall(r"```yaml\n(.*?)```", (PROJECT / "docs/kubernetes.md").read_text(), re.DOTALL)
    [queue] = [each for block in blocks for each in yaml.safe_load_all(block) if "ClusterQueue" in str(each)]
    [group] = queue["spec"]["resourceGroups"]
    quotas = {each["name"]: amount(each["nominalQuota"]) for each in group["flavors"][0]["resources"]}
    assert group["coveredResources"] == list(quotas)
    assert quotas == {name: job["completions"] * amount(value) for name, value in requested.items()}
