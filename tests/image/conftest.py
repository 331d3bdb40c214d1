import shutil
import socket
import subprocess
from pathlib import Path

import boto3
import pytest

from tests.cluster.minio import minio
from tests.image.engine import CACHE, IMAGE, PROJECT, docker, engine, import_folder, make
from tests.image.jobs import container, train_flags, workspace
from tests.image.kubernetes import NODE, NODE_ADDRESS, Cluster
from tests.image.processes import daemon, listens

REGISTRY = "localhost:5000"


@pytest.fixture(scope="session", autouse=True)
def sandbox():
    if socket.gethostname() != NODE:
        pytest.exit("These tests mount and route as root: run them with `make test-image`, which gives them a sandbox.")


@pytest.fixture(scope="session")
def dockerd(tmp_path_factory):
    with engine(tmp_path_factory.mktemp("dockerd")):
        yield


@pytest.fixture
def data(dockerd, miniature, photos, tmp_path):
    """A folder with a model and photos, to mount at /data."""
    yield workspace(tmp_path / "data", miniature("flux"), photos)
    if leftovers := docker("ps", "--all", "--quiet").stdout.split():
        docker("rm", "--force", "--volumes", *leftovers)


@pytest.fixture(scope="session")
def undisturbed(dockerd, miniature, photos, tmp_path_factory):
    """The output of the job that the tests share, from two ranks in one container."""
    folder = workspace(tmp_path_factory.mktemp("undisturbed"), miniature("flux"), photos)
    docker("run", "--rm", "--network=none", *container(folder), *train_flags(nproc_per_node=2))
    return folder / "output"


@pytest.fixture(scope="session")
def registry(dockerd, tmp_path_factory):
    """Holds the image, from `make push`. It keeps its layers between runs, because compressing them takes minutes."""
    folder, store = tmp_path_factory.mktemp("registry"), CACHE / "registry"
    if sum(file.stat().st_size for file in store.rglob("data")) > 8e9:
        shutil.rmtree(store)
    config = folder / "config.yaml"
    config.write_text(
        f"{{version: 0.1, storage: {{filesystem: {{rootdirectory: {store}}}}}, http: {{addr: '{REGISTRY}'}}}}"
    )
    with daemon("docker-registry", "serve", config, logs=folder, ready=lambda: listens("127.0.0.1", 5000)):
        subprocess.run(make("push", f"REGISTRY={REGISTRY}"), cwd=PROJECT, check=True)
        yield REGISTRY


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("kubernetes")) as cluster:
        cluster.start_control_plane()
        yield cluster


@pytest.fixture(scope="session")
def cluster(registry, control_plane, tmp_path_factory):
    pause, root = f"{registry}/pause:1", tmp_path_factory.mktemp("pause")
    shutil.copy(Path("/bin/busybox"), root / "sleep")
    root.chmod(0o755)
    import_folder(root, pause, "--change", 'ENTRYPOINT ["/sleep", "inf"]', "--change", "USER 65535")
    docker("push", pause)

    devices = {"nvidia.com/gpu": "16", "rdma/ib": "2"}
    control_plane.start_node(CACHE / "containerd", pause, f"{registry}/{IMAGE}", devices)
    return control_plane


@pytest.fixture(scope="session")
def credentials(control_plane, tmp_path_factory):
    """The variables with which pods reach a MinIO on their node."""
    with minio(tmp_path_factory.mktemp("minio"), NODE_ADDRESS, 9000, buckets=["test"]) as variables:
        yield variables


@pytest.fixture(scope="session")
def bucket(credentials, miniature, photos, tmp_path_factory):
    """s3://test, with a model and photos in it."""
    bucket = boto3.resource("s3", endpoint_url=credentials["AWS_ENDPOINT_URL"]).Bucket("test")
    inputs = workspace(tmp_path_factory.mktemp("inputs"), miniature("flux"), photos)
    for file in filter(Path.is_file, inputs.rglob("*")):
        bucket.upload_file(str(file), str(file.relative_to(inputs)))
    return bucket
