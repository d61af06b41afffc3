#!/bin/bash
# sbatch examples/cluster.sbatch examples/cluster.json [--set KEY=VALUE ...]
#
# First run `troupe fetch RUN.json` on a node with a network. All nodes must see troupe, the run file and run.dir.
# Slurm places the processes, whatever cluster.hosts says.

# trainer.ranks + rollout.workers, or one more to give the coordinator a task of its own.
#SBATCH --ntasks=4
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
# Saves two minutes before the time limit. Submit the same command again to resume.
#SBATCH --signal=TERM@120

# InfiniBand needs UCX's registration cache.
export UCX_MEM_EVENTS=yes

# Not --kill-on-bad-exit, which would kill the coordinator before it saves.
srun --wait=120 --cpus-per-task="$SLURM_CPUS_PER_TASK" troupe worker "$@"
