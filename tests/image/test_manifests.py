"""What the manifests render to, and whether a real API server and the operators' schemas admit it."""

import json

import pytest
from kubeflow_trainer_api import models

from tests.image.engine import PROJECT
from tests.image.manifests import copy_manifests, render, replace

K8S = PROJECT / "k8s"
SCHEMAS = {
    ("jobset.x-k8s.io/v1alpha2", "JobSet"): models.JobsetV1alpha2JobSet,
    ("trainer.kubeflow.org/v1alpha1", "TrainingRuntime"): models.TrainerV1alpha1TrainingRuntime,
    ("trainer.kubeflow.org/v1alpha1", "TrainJob"): models.TrainerV1alpha1TrainJob,
}


@pytest.fixture(scope="module")
def restricted(control_plane):
    return control_plane.namespace("admission", "restricted")


def job_spec(objects: dict) -> dict:
    if "Job" in objects:
        return objects["Job"]["spec"]
    jobset = objects["JobSet"] if "JobSet" in objects else objects["TrainingRuntime"]["spec"]["template"]
    return jobset["spec"]["replicatedJobs"][0]["template"]["spec"]


def admit(namespace, spec: dict) -> None:
    """Pod Security only warns about a Job, and refuses its pods later."""
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "trial"}, "spec": spec}
    namespace.kubectl("create", "--dry-run=server", "--warnings-as-errors", "--filename=-", input=json.dumps(job))


@pytest.mark.parametrize("overlay", ["batch", "cpu", "volume", "kueue", "jobset", "kubeflow"])
def test_pods_are_admitted_as_restricted(restricted, overlay):
    admit(restricted, job_spec(render(K8S / "overlays" / overlay)))


@pytest.mark.parametrize(
    ("overlay", "kind"), [("jobset", "JobSet"), ("kubeflow", "TrainingRuntime"), ("kubeflow", "TrainJob")]
)
def test_the_operators_objects_fit_their_schemas(overlay, kind):
    """A model refuses a wrong type, drops a field that it does not know, and fills in one that it requires."""
    manifest = render(K8S / "overlays" / overlay)[kind]
    assert SCHEMAS[manifest["apiVersion"], kind].from_dict(manifest).to_dict() == manifest


def test_the_infiniband_overlay_is_outside_restricted(restricted):
    with pytest.raises(AssertionError, match="IPC_LOCK"):
        admit(restricted, job_spec(render(K8S / "overlays/infiniband")))


@pytest.mark.parametrize("folder", ["base", "overlays/volume", "overlays/jobset", "overlays/kubeflow"])
def test_the_node_count_and_the_name_are_each_set_in_one_place(tmp_path, folder):
    k8s = copy_manifests(tmp_path)
    replace(k8s / "base/job.yaml", "completions: 2", "completions: 5")
    replace(k8s / "base/kustomization.yaml", "# nameSuffix", "nameSuffix")
    objects = render(k8s / folder)
    spec = job_spec(objects)
    pod = spec["template"]

    assert (spec["completions"], spec["parallelism"]) == (5, 5)
    variables = {variable["name"]: variable["value"] for variable in pod["spec"]["containers"][0]["env"]}
    if "TrainJob" in objects:
        assert objects["TrainJob"]["spec"]["trainer"]["numNodes"] == 5
        assert objects["TrainJob"]["spec"]["runtimeRef"]["name"] == "dreamfleet-dog"
        assert "DREAMFLEET_NUM_MACHINES" not in variables
    else:
        assert variables["DREAMFLEET_NUM_MACHINES"] == "5"
        assert pod["spec"]["subdomain"] == "dreamfleet-dog"

    assert {each["metadata"]["name"] for each in objects.values()} == {"dreamfleet-dog"}
    assert pod["spec"]["volumes"][0]["configMap"]["name"] == "dreamfleet-dog"
    policy, labels = objects["NetworkPolicy"]["spec"], pod["metadata"]["labels"]
    assert labels["app.kubernetes.io/instance"] == "dreamfleet-dog"
    assert policy["podSelector"] == policy["ingress"][0]["from"][0]["podSelector"] == {"matchLabels": labels}
    if "Service" in objects:
        assert objects["Service"]["spec"]["selector"] == labels


def test_overlays_chain(tmp_path):
    k8s = copy_manifests(tmp_path)
    for overlay, below in {"infiniband": "volume", "jobset": "infiniband", "kueue": "kubeflow"}.items():
        replace(k8s / "overlays" / overlay / "kustomization.yaml", r"\.\./\.\./base", f"../{below}")
    objects = render(k8s / "overlays/kueue")
    pod = job_spec(objects)["template"]["spec"]

    assert "kueue.x-k8s.io/queue-name" in objects["TrainJob"]["metadata"]["labels"]
    assert "rdma/ib" in pod["containers"][0]["resources"]["limits"]
    assert "persistentVolumeClaim" in pod["volumes"][-1]
    assert list(objects).index("TrainingRuntime") < list(objects).index("TrainJob")
