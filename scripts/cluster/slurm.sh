# shellcheck shell=bash
# examples/cluster.sbatch under a real Slurm, whose two nodes are namespaces. This one has the controller.
# shellcheck source=scripts/cluster/common.sh
source "$(dirname "$0")/common.sh"

nodes_are_idle() { [[ $(sinfo --noheader --format=%t 2>/dev/null) == idle ]]; }
queue_is_empty() { [[ -z $(squeue --noheader) ]]; }

start_slurm() {
  mkdir bin state spool
  ln -s "$TROUPE" bin/troupe
  export PATH=$work/bin:$PATH SLURM_CONF=$work/slurm.conf
  # The nodes claim enough cores for the example, so tasks are not bound to any. Their GPUs are stand-ins.
  cat >slurm.conf <<EOF
ClusterName=check
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket=$work/munge.socket
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
MailProg=/bin/true
KillOnBadExit=1
GresTypes=gpu
NodeName=node[1-2] CPUs=64 Gres=gpu:2
PartitionName=all Nodes=node[1-2] Default=yes
EOF
  # The other plugin would ask systemd for a scope.
  echo CgroupPlugin=cgroup/v1 >cgroup.conf
  touch gpu0 gpu1
  echo "Name=gpu File=$work/gpu[0-1]" >gres.conf
  chmod 755 "$work"
  mungekey --create --keyfile munge.key
  munged --foreground --key-file "$work/munge.key" --socket "$work/munge.socket" --pid-file /run/munge.pid \
    --seed-file "$work/munge.seed" &>"$logs/munged" &
  within 20 munged test -S munge.socket
  slurmctld -D &>"$logs/slurmctld" &
  for node in 1 2; do
    # shellcheck disable=SC2016  # The new shell expands it.
    unshare --net --uts --ipc --mount --pid --fork --mount-proc bash -ec \
      'become_host "$1"; touch "$1.booted"; until [[ -e $1.wired ]]; do sleep 0.1; done; slurmd -D & wait' boot "node$node" &>"$logs/node$node" &
    within 20 "node$node to boot" test -e "node$node.booted"
    first_process[node$node]=$(pgrep --parent $!)
    connect_host "node$node" "192.0.2.$node"
    touch "node$node.wired"
  done
  within 60 "the nodes to come up" nodes_are_idle
}

# submit NAME STEPS SBATCH_OPTION... leaves the job's id in $job.
submit() {
  job=$(sbatch --parsable --output="$logs/$1" "${@:3}" "$troupe_root/examples/cluster.sbatch" \
    "$troupe_root/examples/cluster.json" --set "run.dir=$runs/$1" --set "trainer.steps=$2" \
    --set checkpoint.every_steps=0 --set "cluster.colocate=${colocate:-false}")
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

# check_pairs NAME SBATCH_OPTION... wants each node to have one trainer, beside the sampler of the same rank.
check_pairs() {
  colocate=true check_learning "$@"
  holds "$1" events 'map(select(.event == "joined")) | group_by(.host) | map(map("\(.role) \(.rank)") | sort)
    == [["rollout 0", "trainer 0"], ["rollout 1", "trainer 1"]]' || fail "$1 has not paired the roles by node"
}

# expect_strangers_turned_away HOST ADDRESS calls each port of the job on that host from this one, and says nothing.
expect_strangers_turned_away() {
  local port callers=()
  for port in $(on "$1" ss -Hltnp | grep '"troupe"' | grep -oP "$2:\K\d+"); do
    # shellcheck disable=SC2016  # The new shell expands it.
    timeout 30 bash -c 'exec 3<>"/dev/tcp/$0/$1" && [[ -z $(head -c 1 <&3 2>/dev/null) ]]' "$2" "$port" &
    callers+=($!)
  done
  ((${#callers[@]} > 2)) || fail "$1 has no ports of UCX"
  for port in "${callers[@]}"; do wait "$port" || fail "a port of $1 kept a caller without the secret"; done
  say "all ${#callers[@]} ports of $1 turned a caller from another host away"
}

check_killed_worker() {
  submit killed-worker 1000000
  wait_for_step killed-worker 5
  expect_strangers_turned_away node1 192.0.2.1
  on node2 kill -KILL "$(query killed-worker events 'map(select(.event == "joined" and .role == "rollout")) | last.pid')"
  within 60 "the sampler to be replaced" holds killed-worker events 'map(select(.event == "joined")) | length > 4'
  wait_for_step killed-worker $(($(query killed-worker metrics length) + 5))
  scancel --signal=TERM "$job"
  expect_job_exit 143
  say "killed-worker: went on, and saved step $(expect_saved killed-worker)"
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

become_host head
ip link add name switch type bridge
ip address add 192.0.2.9/24 dev switch
ip link set dev switch up
name_hosts "192.0.2.1 node1" "192.0.2.2 node2" "192.0.2.9 head"
start_slurm
say "$(sinfo --version)"

check_learning four-tasks
check_learning five-tasks --ntasks=5 --ntasks-per-node=3
check_pairs block --distribution=block
check_pairs cyclic --distribution=cyclic
check_killed_worker
check_resume scancel scancel --signal=TERM
check_resume time-limit bring_time_limit_near
say "the slurm check passed"
