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

# stop NAME SIGNAL TARGET signals mpirun or a role's process in training, and tells what came of it.
stop() {
  local target sent status=0
  start "$1" 1000000 -n 4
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

# A task starts its worker again, so mpirun never learns of the loss.
check_replacement() {
  start lost-worker 1000000 -n 4
  wait_for_step lost-worker 5
  kill -KILL "$(query lost-worker events 'map(select(.role == "rollout")) | first.pid')"
  within 60 "a fifth worker to join" holds lost-worker events 'map(select(.event == "joined")) | length >= 5'
  wait_for_step lost-worker $(($(query lost-worker metrics last.step) + 5))
  kill -TERM "$(query lost-worker events 'map(select(.event == "joined")) | last.pid')"
  within 60 "mpirun to end" has_ended "$job"
  expect_saved lost-worker >/dev/null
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
check_replacement
say "the mpirun check passed"
