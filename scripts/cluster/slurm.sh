# shellcheck shell=bash
# examples/cluster.sbatch under a real Slurm of one node.
# shellcheck source=scripts/cluster/common.sh
source "$(dirname "$0")/common.sh"

node_is_idle() { [[ $(sinfo --noheader --format=%t 2>/dev/null) == idle ]]; }
queue_is_empty() { [[ -z $(squeue --noheader) ]]; }

start_slurm() {
  mkdir bin state spool
  ln -s "$TROUPE" bin/troupe
  export PATH=$work/bin:$PATH SLURM_CONF=$work/slurm.conf
  # The node claims enough cores for the example, so tasks are not bound to any.
  cat >slurm.conf <<EOF
ClusterName=check
SlurmctldHost=node
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
MailProg=/bin/true
NodeName=node CPUs=64
PartitionName=all Nodes=node Default=yes
EOF
  # The other plugin would ask systemd for a scope.
  echo CgroupPlugin=cgroup/v1 >cgroup.conf
  mungekey --create --keyfile munge.key
  munged --foreground --key-file "$work/munge.key" --socket /run/munge.socket --pid-file /run/munge.pid \
    --seed-file "$work/munge.seed" &>"$logs/munged" &
  within 20 munged test -S /run/munge.socket
  slurmctld -D &>"$logs/slurmctld" &
  slurmd -D &>"$logs/slurmd" &
  within 60 "the node to come up" node_is_idle
}

# submit NAME STEPS SBATCH_OPTION... leaves the job's id in $job.
submit() {
  job=$(sbatch --parsable --output="$logs/$1" "${@:3}" "$troupe_root/examples/cluster.sbatch" \
    "$troupe_root/examples/cluster.json" --set "run.dir=$runs/$1" --set "trainer.steps=$2" \
    --set checkpoint.every_steps=0)
}

expect_job_exit() {
  local status
  within 180 "job $job to end" queue_is_empty
  status=$(scontrol show job "$job" | grep -oP '\bExitCode=\K\S+')
  [[ $status == "$1:0" ]] || fail "job $job ended with $status, not $1:0"
  no_troupe_is_left || fail "job $job left processes"
}

# check_learning NAME SBATCH_OPTION...
check_learning() {
  submit "$1" 30 "${@:2}"
  expect_job_exit 0
  expect_learning "$1"
  expect_transports "$1"
}

# check_resume NAME COMMAND... where the command, given the job's id, makes Slurm send TERM.
check_resume() {
  local start step before
  submit "$1" 1000000
  wait_for_step "$1" 5
  start=$(now)
  "${@:2}" "$job"
  expect_job_exit 143
  step=$(expect_saved "$1")
  say "$1: saved step $step and ended after $(since "$start")"

  before=$(<"$runs/$1/metrics.jsonl")
  submit "$1" $((step + 25))
  expect_job_exit 0
  # The lines hold times, so a fresh start would not repeat them.
  [[ $(head -n "$step" "$runs/$1/metrics.jsonl") == "$before" ]] || fail "$1 started afresh"
  holds "$1" metrics "map(.step) == [range(1; $step + 26)]" || fail "$1 did not go on from step $step"
  expect_learning "$1"
}

# Slurm looks at time limits twice a minute.
bring_time_limit_near() { scontrol update "JobId=$1" TimeLimit=2; }

become_host node
# Slurm resolves no name while loopback is the only interface.
ip link add name eth0 type veth peer name eth1
ip address add 192.0.2.1/24 dev eth0
ip link set dev eth0 up
name_hosts "192.0.2.1 node"
start_slurm
say "$(sinfo --version)"

check_learning four-tasks
check_learning five-tasks --ntasks=5
check_resume scancel scancel --signal=TERM
check_resume time-limit bring_time_limit_near
say "the slurm check passed"
