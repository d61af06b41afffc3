#!/bin/bash
# sbatch examples/cluster.sbatch examples/cluster.json [--set KEY=VALUE ...]
#
# First run `troupe fetch RUN.json` on a node with a network. All nodes must see troupe, the run file and run.dir.
# Slurm places the processes, whatever cluster.hosts says.

# There is a task for each trainer and each sampler, with a GPU for each task. With cluster.colocate, two tasks share one.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
# Saves two minutes before the time limit. Submit the same command again to resume.
#SBATCH --signal=TERM@120
# When a node fails, the coordinator gets to save what it can.
#SBATCH --no-kill

# InfiniBand needs UCX's registration cache.
export UCX_MEM_EVENTS=yes

# A task that ends must not end the others, whatever the site's defaults are. The coordinator decides that.
srun --no-kill --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" troupe worker "$@"
