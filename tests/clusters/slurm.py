"""Slurm's own daemons on the two hosts, with all their files in the test's folder."""

import os
import re

from tests.clusters.hosts import require_programs, wait_until

_CONFIGURATION = """
ClusterName=test
SlurmctldHost=host0
SlurmUser=root
AuthInfo=cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MinJobAge=3600
GresTypes=gpu
NodeName=host[0-1] CPUs=32 RealMemory=400000 Gres=gpu:4
SlurmdTimeout=20
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=all Nodes=ALL Default=YES State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 State=UP
"""


class Slurm:
    """Its nodes claim the cores, memory and GPUs that the manual's scripts ask for."""

    def __init__(self, network):
        require_programs("slurm-wlm and munge", "slurmctld", "slurmd", "sbatch", "munged")
        self.login = network.hosts[0]
        (folder := self.login.folder / "slurm").mkdir()
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
        (folder / "gres.conf").write_text("Name=gpu File=/run/gpu[0-3]\n")
        (key := folder / "munge.key").write_bytes(os.urandom(128))
        key.chmod(0o600)
        for host in network.hosts:
            host.env["SLURM_CONF"] = str(folder / "slurm.conf")
            host.run(
                "bash", "-c", "mkdir /run/munge; for n in /run/gpu{0..3}; do mknod $n c 1 3; done"
            )
            files = [f"--{kind}-file=/run/munge/{kind}" for kind in ("log", "pid", "seed")]
            host.run("munged", "--force", f"--key-file={key}", *files)
        self.login.start("slurmctld", "-D")
        for host in network.hosts:
            host.start("slurmd", "-D")
        wait_until(
            lambda: self.login.run("sinfo", "-h", "-p", "all", "-o", "%D %T") == "2 idle\n", 60
        )

    def jobs(self):
        """Each job's fields, as `scontrol` names them."""
        lines = self.login.run("scontrol", "--oneliner", "show", "jobs").splitlines()
        return [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]

    def wait_for_all(self, seconds=600):
        wait_until(lambda: not self.login.run("squeue", "--noheader"), seconds)

    def output(self):
        return "".join(file.read_text() for file in sorted(self.login.folder.glob("slurm-*.out")))
