# shellcheck shell=bash
# troupe worker under Open MPI's mpirun, on one host.
# shellcheck source=scripts/cluster/common.sh
source "$(dirname "$0")/common.sh"

# start NAME STEPS MPIRUN_OPTION... starts a job in the background, as $job.
start() {
  TMPDIR=$work mpirun --allow-run-as-root --bind-to none --oversubscribe "${@:3}" \
    "$TROUPE" worker "$troupe_root/examples/cluster.json" --set "run.dir=$runs/$1" --set "trainer.steps=$2" \
    --set checkpoint.every_steps=0 &>"$logs/$1" &
  job=$!
}

# check_learning NAME TASKS
check_learning() {
  start "$1" 30 -n "$2"
  expect_exit 0 180 "$job"
  expect_learning "$1"
  expect_transports "$1"
}

# stop NAME SIGNAL TARGET MPIRUN_OPTION... signals mpirun or a role's process in training, and tells what came of it.
stop() {
  local target sent status=0
  start "$1" 1000000 -n 4 "${@:4}"
  wait_for_step "$1" 5
  target=$job
  [[ $3 == mpirun ]] || target=$(query "$1" events "map(select(.role == \"$3\")) | first.pid")
  sent=$(now)
  kill "-$2" "$target"
  within 60 "mpirun to end" has_ended "$job"
  wait "$job" || status=$?
  within 10 "the workers to end" no_troupe_is_left
  say "$2 to $3: exit $status after $(since "$sent"), at step $(query "$1" metrics last.step);" \
    "the checkpoint is of step $(saved_step "$1")"
}

become_host node
name_hosts "127.0.0.1 node"
say "$(mpirun --version | sed -n 1p)"

check_learning four-tasks 4
check_learning five-tasks 5
# Open MPI 5 sends KILL a quarter of a second after TERM, and no setting changes that. So this one need not save.
stop term-to-mpirun TERM mpirun
stop term-to-task TERM rollout
expect_saved term-to-task >/dev/null
# Without this option, a task that dies brings the same quick KILL on the others.
stop lost-task KILL rollout --runtime-options recoverable
expect_saved lost-task >/dev/null
expect_output lost-task "rollout [0-9]+ failed"
say "the mpirun check passed"
