"""The manual's command for several machines, as two nodes on loopback."""

import shlex
import subprocess
import sys
from pathlib import Path

from tests.cluster.jobs import PMH, STUDY, scores, sh


def on_two_nodes(command):
    """What each node prints."""
    torchrun = f"{shlex.quote(sys.executable)} -m torch.distributed.run --nnodes 2 --nproc_per_node 1"
    meeting = "--master_addr 127.0.0.1 --master_port 29500"
    trainer = "--trainer.num_nodes 2 --trainer.devices 1 --trainer.strategy ddp"
    commands = [f"{torchrun} --node_rank {rank} {meeting} -m pmh_lightning {command} {trainer}" for rank in (0, 1)]
    nodes = [subprocess.Popen(shlex.split(line), stdout=subprocess.PIPE, text=True) for line in commands]
    printed = [node.communicate(timeout=400)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0]
    return printed


def test_a_study_on_two_nodes_equals_one_on_two_devices_and_its_checkpoint_scores_alike():
    assert ["too few seeds" in printed for printed in on_two_nodes(f"{STUDY} --out nodes")] == [True, False]
    sh(f"{PMH} {STUDY} --out devices --trainer.devices 2 --trainer.strategy ddp")
    assert scores("nodes") == scores("devices")
    first, second = on_two_nodes(f"test digits --ckpt_path {Path('nodes/runs/erm-0/last.ckpt')}")
    assert f"{scores('nodes')['erm']['clean']:.4g}" in first
    assert "accuracy" not in second
