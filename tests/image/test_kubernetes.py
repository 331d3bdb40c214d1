"""The shipped manifests and the pushed image, on a real cluster."""

import json
import re

import pytest

from tests.cluster import many_runs
from tests.image.engine import docker
from tests.image.jobs import WEIGHTS, assert_same_weights, container, job_settings, workspace
from tests.image.manifests import prepare, replace
from tests.image.processes import wait_for

S3 = "s3://test"


@pytest.fixture
def namespace(cluster, credentials, request):
    name = re.sub("[^a-z]+", "-", request.node.originalname)[:60].strip("-")
    namespace = cluster.namespace(name, getattr(request, "param", "restricted"))
    literals = (f"--from-literal={key}={value}" for key, value in credentials.items())
    namespace.kubectl("create", "secret", "generic", "dreamfleet-s3", *literals)
    yield namespace
    print(namespace.story())
    namespace.kubectl("delete", "jobs", "--all")
    namespace.kubectl("delete", "pods", "--all", "--grace-period=1")


def ending(namespace) -> str:
    return wait_for(namespace.outcome, "the Job's end", every=2)


def keys(bucket, prefix: str) -> list[str]:
    return [each.key for each in bucket.objects.filter(Prefix=prefix)]


def read(bucket, key: str) -> bytes:
    return bucket.Object(key).get()["Body"].read()


def test_a_deleted_pod_does_not_change_the_weights(namespace, registry, bucket, undisturbed, tmp_path):
    k8s = prepare(tmp_path, registry, job_settings(S3, "disturbed"))
    namespace.kubectl("apply", "--kustomize", k8s / "base")

    wait_for(lambda: keys(bucket, "disturbed/checkpoint-") or namespace.outcome(), "a checkpoint", every=1)
    namespace.kubectl("delete", "pod", "--selector=batch.kubernetes.io/job-completion-index=1", "--wait=false")

    assert ending(namespace) == "Complete"
    codes = sorted(namespace.exit_codes().values())
    assert codes[:3] == [0, 0, 75], "pod 0 should have stopped with its peer, and both come back"
    assert not namespace.list("jobs")[0]["status"].get("failed"), "the restart should be free"
    logs = namespace.logs()
    (stopped_at,) = set(re.findall(r"Stopped at step (\d+)", logs))
    assert re.search(rf"Resuming from .*, at step {stopped_at}\b", logs), "no step should be taken twice"
    assert_same_weights(read(bucket, f"disturbed/{WEIGHTS}"), undisturbed)
    steps = [json.loads(row)["step"] for row in read(bucket, "disturbed/metrics.jsonl").splitlines()]
    assert steps == list(range(1, job_settings()["max_train_steps"] + 1))


def test_three_pods_finish_each_good_run_once_while_they_are_killed(
    namespace, registry, bucket, credentials, data, tmp_path, monkeypatch
):
    for name, value in credentials.items():
        monkeypatch.setenv(name, value)
    overlay = prepare(tmp_path, registry, {}) / "overlays/batch"
    replace(overlay / "kustomization.yaml", "parallelism, value: 4", "parallelism, value: 3")
    replace(overlay / "kustomization.yaml", "requests: .*", "requests: { memory: 1Gi }")
    (overlay / "runs.yaml").write_text(json.dumps({"runs": many_runs.twenty_runs(f"{S3}/model", f"{S3}/photos")}))
    many_runs.make_bucket()
    namespace.kubectl("apply", "--kustomize", overlay)
    many_runs.disturb()

    # In the image too, whose torch may round otherwise than ours.
    calm = many_runs.twenty_runs("/data/model", "/data/photos", "/data/calm")
    (data / "runs.yaml").write_text(json.dumps({"runs": [calm[number] for number in many_runs.GOOD]}))
    docker("run", "--rm", "--network=none", *container(data), "batch", "/data/runs.yaml")

    assert ending(namespace) == "Failed"
    codes = set(namespace.exit_codes().values())
    assert codes == {2, 75, 137}
    logs = namespace.logs()
    assert "Of 20 runs: 19 finished, 1 failed." in logs and "Traceback" not in logs
    many_runs.assert_as_undisturbed(many_runs.evidence(), data / "calm")


def test_a_bad_config_fails_the_job_once_and_says_why(namespace, registry, tmp_path):
    k8s = prepare(tmp_path, registry, job_settings(S3, "bad", lerning_rate=1))
    namespace.kubectl("apply", "--kustomize", k8s / "base")

    assert ending(namespace) == "Failed"
    assert "failed with exit code 2" in namespace.kubectl("get", "job", "--output=yaml").replace("\n      ", " ")
    assert namespace.kubectl("get", "events").count("Created pod") <= 2
    description = namespace.kubectl("describe", "pods")
    assert "lerning_rate" in description
    assert "Traceback" not in description


def test_the_single_node_file_trains_a_lora(namespace, registry, bucket, tmp_path):
    k8s = prepare(tmp_path, registry, job_settings(S3, "single", method="lora", zero_stage="auto", max_train_steps=3))
    namespace.kubectl("apply", "--filename", k8s / "single-node.yaml")

    assert ending(namespace) == "Complete"
    assert "single/pytorch_lora_weights.safetensors" in keys(bucket, "single/")


def test_the_cpu_try_out_needs_nothing_but_the_image(namespace, registry, tmp_path):
    namespace.kubectl("delete", "secret", "dreamfleet-s3")
    namespace.kubectl("apply", "--kustomize", prepare(tmp_path, registry, {}) / "overlays/cpu")

    assert ending(namespace) == "Complete"
    assert list(namespace.exit_codes().values()) == [0, 0]


def test_two_pods_train_on_a_volume(namespace, registry, miniature, photos, tmp_path):
    data = workspace(tmp_path / "data", miniature("flux"), photos)
    size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"]}
    for kind, spec in {
        "PersistentVolume": {"capacity": size, "hostPath": {"path": str(data)}, **modes},
        "PersistentVolumeClaim": {"resources": {"requests": size}, **modes},
    }.items():
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "dreamfleet-data"}, "spec": spec}
        namespace.kubectl("create", "--filename=-", input=json.dumps(manifest))
    k8s = prepare(tmp_path, registry, job_settings(max_train_steps=3))
    namespace.kubectl("apply", "--kustomize", k8s / "overlays/volume")

    assert ending(namespace) == "Complete"
    assert (data / "output" / WEIGHTS).exists()


@pytest.mark.parametrize("namespace", ["privileged"], indirect=True)
def test_the_infiniband_overlay_really_grants_ipc_lock(namespace, registry, tmp_path):
    k8s = prepare(tmp_path, registry, {})
    replace(k8s / "base/job.yaml", r"args: .*", "command: [grep, CapEff, /proc/self/status]")
    namespace.kubectl("apply", "--kustomize", k8s / "overlays/infiniband")

    assert ending(namespace) == "Complete"
    assert int(namespace.kubectl("logs", "job/dreamfleet").split()[-1], 16) == 1 << 14  # that, and no other
