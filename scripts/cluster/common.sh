# shellcheck shell=bash
# What the checks share. Each is the first process in new namespaces, and gets an empty folder as $1.
# A job called NAME has the run folder $runs/NAME, and prints to $logs/NAME.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/lib/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../lib/environment.sh"
(($$ == 1)) || fail "run this through scripts/cluster-check"

work=$1
runs=$work/runs
logs=$work/logs
mkdir "$runs" "$logs"
cd "$work"
# The checks are of the defaults, and must not reach a real scheduler.
unset "${!UCX_@}" "${!UCC_@}" "${!SLURM_@}" "${!SBATCH_@}" "${!OMPI_@}" "${!PMIX_@}" "${!PRTE_@}"

show_logs() { find "$logs" -type f -printf '%T@ %p\n' | sort -n | cut -d' ' -f2- | xargs -r -d '\n' tail -v -n 15 >&2; }
trap '(($? == 0)) || { show_logs; say "the check failed"; }' EXIT

# Makes the current namespaces look like a freshly booted host called $1.
become_host() {
  echo "$1" >/proc/sys/kernel/hostname
  # UCX finds its devices in /sys, which shows the network of whoever mounted it.
  mount -t sysfs sysfs /sys
  mount -t tmpfs tmpfs /dev/shm
  mount -t tmpfs -o mode=755 tmpfs /run
  cat /proc/sys/kernel/random/uuid >/run/boot_id
  mount --bind /run/boot_id /proc/sys/kernel/random/boot_id
  ip link set lo up
}

declare -A first_process
export -f become_host

# on HOST COMMAND...
on() { nsenter --target "${first_process[$1]}" --net --uts --ipc --mount --pid "${@:2}"; }

# connect_host HOST ADDRESS joins the namespaces of first_process[HOST] to the bridge `switch`.
connect_host() {
  ip link add name "$1" type veth peer name eth0 netns "${first_process[$1]}"
  ip link set dev "$1" master switch up
  on "$1" ip address add "$2/24" dev eth0
  on "$1" ip link set dev eth0 up
}

# Shows these lines as /etc/hosts, in this mount namespace only.
name_hosts() {
  printf '%s\n' "127.0.0.1 localhost" "$@" >"$work/hosts"
  mount --bind "$work/hosts" /etc/hosts
}

now() { date +%s%3N; }
since() { printf '%d.%d s' $((($(now) - $1) / 1000)) $((($(now) - $1) % 1000 / 100)); }

# within SECONDS WHAT COMMAND... waits until the command succeeds.
within() {
  local deadline=$(($(now) + 1000 * $1))
  until "${@:3}"; do
    (($(now) < deadline)) || fail "waited $1 s in vain for $2"
    sleep 0.1
  done
}

has_ended() { ! kill -0 "$1" 2>/dev/null; }
no_troupe_is_left() { ! pgrep --full "^($TROUPE|\S*troupe) (launch|worker) " >/dev/null; }

# expect_exit STATUS SECONDS PID waits for a process in the background.
expect_exit() {
  local status=0
  within "$2" "a process to end" has_ended "$3"
  wait "$3" || status=$?
  ((status == $1)) || fail "the exit status is $status, not $1"
}

expect_output() { grep -Eq -- "$2" "$logs/$1" || fail "$1 did not print: $2"; }

# query NAME FILE FILTER gives jq all the whole lines of a run's FILE.jsonl.
query() {
  jq --exit-status --raw-output --raw-input --slurp "split(\"\n\")[:-1] | map(fromjson) | $3" "$runs/$1/$2.jsonl"
}
holds() { query "$@" >/dev/null 2>&1; }

wait_for_step() { within 120 "step $2 of $1" holds "$1" metrics "length >= $2"; }

# Prints the step of the newest checkpoint, or 0.
saved_step() {
  local path step=0
  for path in "$runs/$1"/checkpoints/step_*; do
    if [[ $path =~ /step_([0-9]+)$ ]] && ((BASH_REMATCH[1] > step)); then step=${BASH_REMATCH[1]}; fi
  done
  echo "$step"
}

# Prints the step at which a job was stopped, which must be the one that it saved.
expect_saved() {
  local step
  step=$(query "$1" metrics 'last.step')
  (($(saved_step "$1") == step)) || fail "$1 stopped at step $step, but its checkpoint is of step $(saved_step "$1")"
  echo "$step"
}

expect_learning() {
  local rewards
  rewards=$(query "$1" validation \
    '"held-out reward \(first.reward_mean) before, \(last.reward_mean) after step \(last.step)"')
  holds "$1" validation 'last.reward_mean > first.reward_mean + 0.3' || fail "$1 did not learn: $rewards"
  say "$1: $rewards"
}

# Every link must be over TCP between hosts and over shared memory within one.
expect_transports() {
  # shellcheck disable=SC2016  # The variables are jq's.
  local links='(map(select(.event == "start") | {key: "\(.role) \(.rank)", value: .host}) | from_entries) as $hosts
    | map(select(.event == "link") | .host as $host | .detail | capture("(from|with) (?<peer>.+) over (?<over>.+)")
      | .near = ($hosts[.peer] == $host))'
  query "$1" events "$links"' | group_by([.near, .over])[]
    | "\(length) links \(if first.near then "within a host" else "between hosts" end) over \(first.over)"' |
    while read -r line; do say "$1: $line"; done
  holds "$1" events "$links"' | any(.near)
    and all(.near == (.over | test("/memory")) and (.near or (.over | test("tcp/"))))' ||
    fail "$1 has a link over the wrong transport"
}
