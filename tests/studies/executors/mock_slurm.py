"""Slurm's commands as shell scripts, whose jobs are process groups on this machine.

tests/clusters has the real Slurm.
"""

import contextlib
import os
import signal

_SCRIPTS = {
    "sinfo": 'cat "$state/partitions"',
    "squeue": '[ ! -e "$state/down" ] || exit 1; cat "$state"/queue/* 2>/dev/null; true',
    "srun": 'while [[ $1 == --* ]]; do [[ $1 == --output ]] && shift; shift; done; exec "$@"',
    "scancel": 'shift; for id; do kill -TERM -- "-$(cat "$state/groups/$id")"; done; true',
    "sbatch": r"""
        if [ -e "$state/refusal" ]; then cat "$state/refusal" >&2; exit 1; fi
        id=$(( $(ls "$state/scripts" | wc -l) + 1 ))
        cp "$1" "$state/scripts/$id"
        option() { eval "echo $(sed -n "s/^#SBATCH --$1=//p" "$state/scripts/$id")"; }
        log=$(option output)
        echo "$id|RUNNING|None|$(option job-name)" > "$state/queue/$id"
        export SLURM_JOB_ID=$id SLURM_NTASKS=1 SLURM_PROCID=0 state
        setsid bash -c '
            trap : TERM
            trap "rm -f $state/queue/$SLURM_JOB_ID" EXIT
            [ ! -e "$state/prologue" ] || . "$state/prologue"
            . "$state/scripts/$SLURM_JOB_ID"' >"${log/\%j/$id}" 2>&1 </dev/null &
        echo $! > "$state/groups/$id"
        echo "Submitted batch job $id"
    """,
}


class MockSlurm:
    def __init__(self, folder):
        self.folder = folder
        for name in ("bin", "scripts", "queue", "groups"):
            (folder / name).mkdir(parents=True)
        (folder / "partitions").write_text("all*|infinite|(null)\n")
        for name, script in _SCRIPTS.items():
            (file := folder / "bin" / name).write_text(f"#!/bin/bash\nstate='{folder}'\n{script}\n")
            file.chmod(0o755)

    def scripts(self):
        return [file.read_text() for file in sorted((self.folder / "scripts").iterdir())]

    def queued(self):
        return sorted(file.name for file in (self.folder / "queue").iterdir())

    def signal(self, job, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int((self.folder / "groups" / job).read_text()), number)

    def give_up(self, job):
        """As when its node no longer answers. The job itself goes on."""
        (self.folder / "queue" / job).unlink()

    def shut_down(self):
        for job in self.queued():
            self.signal(job, signal.SIGKILL)
