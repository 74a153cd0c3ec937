import importlib.util
import sys

import pytest
from jax._src.clusters import cloud_tpu_cluster

from criticr_jax.data import cluster
from criticr_jax.data.settings import ClusterSettings
from tests import processes


def found(monkeypatch, settings=(), **environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    return cluster._find_cluster(ClusterSettings(**dict(settings)))


def test_a_batch_script_without_srun_works_alone(monkeypatch):
    assert not found(monkeypatch, SLURM_JOB_ID=1, SLURM_NTASKS=4, SLURM_PROCID=0)


def test_a_slurm_task_that_has_a_node_to_itself_takes_all_of_its_gpus(monkeypatch):
    each_node = found(monkeypatch, SLURM_STEP_NUM_TASKS=2, SLURM_STEP_NUM_NODES=2)
    assert each_node == {"cluster_detection_method": "slurm", "local_device_ids": []}
    assert found(monkeypatch, SLURM_STEP_NUM_TASKS=16) == {"cluster_detection_method": "slurm"}
    assert not found(monkeypatch, {"process_count": 1})


@pytest.mark.parametrize(("workers", "joins"), [("a", False), ("a,b,c,d", True)])
def test_a_tpu_vm_joins_the_other_hosts_of_its_slice(monkeypatch, workers, joins):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "libtpu" or None)
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
    # JAX would ask the cloud's metadata server.
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", lambda _: ("", 404))
    environment = {"TPU_WORKER_HOSTNAMES": workers, "TPU_WORKER_ID": 0, "TPU_SKIP_MDS_QUERY": 1}
    assert bool(found(monkeypatch, **environment)) == joins


def test_a_task_that_shares_its_node_collects_on_its_own_gpu(monkeypatch):
    assert cluster.own_gpu() is None
    found(monkeypatch, SLURM_STEP_NUM_TASKS=4, SLURM_LOCALID=1, CUDA_VISIBLE_DEVICES="4,6,7")
    assert cluster.own_gpu() == "6"


def test_the_cpu_can_be_chosen_on_a_tpu_vm_where_jax_names_its_own_platforms():
    code = """if True:
        import os; os.environ.pop("JAX_PLATFORMS", None)
        import jax, criticr_jax.data.cluster as cluster
        jax.config.update("jax_platforms", "tpu,cpu")
        cluster.on_tpu_pod = lambda: True
        cluster.keep_off_pod()
        print(jax.default_backend())"""
    assert processes.python(code) == "cpu\n"


_JOINED = """if True:
    import logging, sys, time, numpy
    from criticr_jax import CriticrError
    from criticr_jax.data.cluster import join_hosts
    from criticr_jax.data.settings import ClusterSettings
    logging.basicConfig()
    try:
        with join_hosts(ClusterSettings()) as hosts:
            {}
    except CriticrError as error:
        print(error)
        sys.exit(2)"""


def pod_doing(statement):
    return processes.Pod([sys.executable, "-c", _JOINED.format(statement)], slurm=True)


def test_arrays_larger_than_a_message_arrive_whole_and_in_order():
    gather = "hosts.gather_arrays({'a': numpy.arange(*[(0, 5), (5, 400_000)][hosts.index])})['a']"
    with pod_doing(f"print(numpy.array_equal({gather}, numpy.arange(400_000)))") as pod:
        assert all("True" in output for output in pod.finish())


def test_a_failure_ends_a_busy_process_with_its_message():
    statement = "if hosts.index: raise CriticrError('No room.')\n            time.sleep(999)"
    with pod_doing(statement) as pod:
        assert "Process 1 failed: No room." in pod.finish(2)[0]


def test_sigterm_to_a_waiting_process_stops_all_with_its_status():
    statement = "print('joined', flush=True); hosts.on_leader(lambda: time.sleep(999))"
    with pod_doing(statement) as pod:
        pod.wait_until(lambda: "joined" in pod.output[1])
        pod.members[1].terminate()
        pod.finish(143)
