#include <algorithm>

#include <fmt/ranges.h>

#include <troupe/engine/cluster/supervisor.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

using Kind = Failed::Kind;

// These bound the pause between two tries to start a process on a host that does not answer.
constexpr double first_pause_seconds = 0.25, longest_pause_seconds = 10;

// ssh ends with status 255 at its own failures, and if the remote command was killed.
constexpr int ssh_failed = 255, first_tries = 3;

/// Whether the status shows that a process was killed, directly or as a shell reports it.
bool was_killed(int status) { return status < 0 || (status > 128 && status < ssh_failed); }

std::string host_of(const Place& place) { return place.host.empty() ? host_name() : place.host; }

}  // namespace

Supervisor::Supervisor(const RunConfig& config, const Placement& placement, Post& post)
    : config_(config), placement_(placement), post_(post), roles_(config) {
  for (const Place& place : placement.places)
    seats_.push_back({.place = place, .patience_seconds = config.cluster.join_seconds / 2});
}

bool Supervisor::restarts_together(const std::string& role) const {
  return restart_of(roles_.at(role), /*supervised=*/true) == Restart::together;
}

std::size_t Supervisor::find(const std::string& role, std::int64_t rank) const {
  const auto is_it = [&](const Seat& seat) { return seat.place.rank == rank && seat.place.role == role; };
  return std::ranges::find_if(seats_, is_it) - seats_.begin();
}

void Supervisor::open(double now) {
  is_open_ = true;
  for (Seat& seat : seats_) {
    seat.missing_since = now;
    if (seat.state == State::working) seat.state = State::waiting;
  }
  if (given_up_) return give_up(*given_up_);
  tick(now);
}

void Supervisor::tick(double now) {
  for (std::size_t i = 0; i < seats_.size() && is_open_; ++i) {
    Seat& seat = seats_[i];
    if (seat.state == State::waiting) {
      seat.state = State::working;
      post_.welcome(i);
    } else if (seat.state == State::due && now >= seat.start_at) {
      seat.state = State::starting;
      seat.start_at = now;
      if (i < placement_.launched) post_.start(i, seat.incarnation);
    } else if (seat.state != State::left && !has_joined(i) && now - seat.missing_since > config_.cluster.join_seconds) {
      give_up(describe_missing(seat));
    } else if (seat.state == State::starting && i < placement_.launched &&
               now - seat.start_at > seat.patience_seconds) {
      // Behind ssh, nothing else shows that it has frozen or that its host is gone.
      const Place& place = seat.place;
      try_again(
          i,
          {place.role, place.rank,
           fmt::format("{} on {} has not joined after {:.0f} s", place.name(), host_of(place), seat.patience_seconds),
           Kind::lost, seat.incarnation, 0, host_of(place)},
          now);
      seat.patience_seconds *= 2;
    }
  }
}

std::size_t Supervisor::admit(const Hello& hello, double now) {
  const RoleSpec* role = roles_.find(hello.role);
  if (role == nullptr) throw InputError("the job has no role {}", printable(hello.role));
  const bool is_extra = role->kind == RoleKind::sampler && hello.rank < 0;
  const std::size_t index = is_extra ? seats_.size() : find(hello.role, hello.rank);
  if (is_extra) {
    seats_.push_back({{.rank = role->count + std::ssize(seats_) - std::ssize(placement_.places)}});
  } else if (index >= placement_.places.size() ||
             (has_joined(index) && hello.incarnation == seats_[index].incarnation)) {
    throw InputError("the job is not waiting for {} {}", hello.role, hello.rank);
  }
  Seat& seat = seats_[index];
  if (hello.incarnation < seat.incarnation) {
    const std::string why = fmt::format("process {} has been replaced as {}", hello.pid, seat.place.name());
    post_.log({"refused", hello.role, hello.rank, hello.host, hello.pid, 0, -1, why});
    throw InputError("{}", why);
  }
  if (seat.hello && has_joined(index)) {
    const Hello& old = *seat.hello;
    lose({old.role, old.rank, fmt::format("lost process {} on {}: its parent has started another", old.pid, old.host),
          Kind::lost, old.incarnation, old.pid, old.host},
         now);
  }
  seat.state = State::waiting;
  seat.incarnation = hello.incarnation;
  seat.hello = hello;
  seat.pause_seconds = 0;
  seat.patience_seconds = config_.cluster.timeout_seconds + 3 * (now - seat.start_at);
  hosts_.insert(hello.host);
  return index;
}

void Supervisor::lose(const Failed& failed, double now) {
  const std::size_t index = find(failed.role, failed.rank);
  if (index == seats_.size() || !has_joined(index) || failed.incarnation != seats_[index].incarnation) return;
  Seat& seat = seats_[index];
  const bool is_extra = index >= placement_.places.size(), was_working = seat.state == State::working;
  log(is_extra ? "left" : "lost", failed, failed.reason);
  vacate(index, failed.reason, now);
  if (was_working) post_.to_coordinator(failed);
  if (is_extra) {
    seat.state = State::left;
  } else if (restarts_together(failed.role) && was_working) {
    // The coordinator stops, and restart_trainers() counts this once for all ranks.
    close();
  } else {
    if (was_working) vacate_other_ranks(index, now);
    count(restarts_of(seat), failed);
  }
}

void Supervisor::vacate_other_ranks(std::size_t index, double now) {
  const auto sampler_at = [&](std::size_t seat) {
    const RoleKind kind = roles_.at(seats_[seat].place.role).kind;
    return samples(kind) ? sampler_of(config_, kind, seats_[seat].place.rank).first : -1;
  };
  const std::string why = fmt::format("its sampler has lost {}", seats_[index].place.name());
  for (std::size_t i = 0; i < seats_.size() && sampler_at(index) >= 0; ++i) {
    if (sampler_at(i) != sampler_at(index) || seats_[i].state != State::working) continue;
    const Failed failed{seats_[i].place.role, seats_[i].place.rank, why, Kind::lost, seats_[i].incarnation};
    vacate(i, why, now);
    post_.to_coordinator(failed);
  }
}

void Supervisor::ended(std::size_t index, std::int64_t incarnation, int status, const std::string& how, double now) {
  Seat& seat = seats_.at(index);
  if (incarnation != seat.incarnation) return;
  const Place& place = seat.place;
  Failed failed{place.role, place.rank, "", Kind::lost, incarnation, 0, host_of(place)};
  if (seat.hello && has_joined(index)) {
    failed.pid = seat.hello->pid;
    failed.host = seat.hello->host;
    failed.reason = fmt::format("lost process {} on {}: {}", failed.pid, failed.host, how);
    return lose(failed, now);
  }
  failed.reason = fmt::format("could not start {} on {}: {}", place.name(), failed.host, how);
  if (status == 2) failed.kind = Kind::bad_input;
  // A place that has never worked is more likely set up wrongly than out of reach for a while.
  const bool may_pass = seat.hello || was_killed(status) || (status == ssh_failed && incarnation + 1 < first_tries);
  if (status == 2 || !may_pass) return give_up(failed);
  try_again(index, failed, now);
  if (was_killed(status)) count(restarts_of(seat), failed);
}

void Supervisor::try_again(std::size_t index, const Failed& failed, double now) {
  log("lost", failed, failed.reason);
  double& pause = seats_[index].pause_seconds;
  pause = std::clamp(2 * pause, first_pause_seconds, longest_pause_seconds);
  vacate(index, failed.reason, now);
}

std::optional<Failed> Supervisor::restart_trainers(const Failed& cause, double now) {
  count(trainer_restarts_, cause);
  for (std::size_t i = 0; i < seats_.size() && !given_up_; ++i) {
    if (!restarts_together(seats_[i].place.role) || seats_[i].state != State::working) continue;
    vacate(i, "the trainers start again from the last checkpoint", now);
  }
  return given_up_;
}

void Supervisor::vacate(std::size_t index, const std::string& why, double now) {
  Seat& seat = seats_[index];
  if (has_joined(index)) seat.missing_since = now;
  seat.state = State::due;
  seat.start_at = now + seat.pause_seconds;

  ++seat.incarnation;
  post_.dismiss(index, why);
}

void Supervisor::count(Restarts& restarts, const Failed& cause) {
  if (given_up_) return;
  const std::int64_t most = config_.cluster.max_restarts;
  if (auto end = restarts.add(cause, most)) return give_up(std::move(*end));
  const char* what =
      &restarts == &trainer_restarts_ ? "the trainers go on from the last checkpoint" : "a new process takes its place";
  log("restart", cause, fmt::format("{} ({} of at most {})", what, restarts.count, most));
}

void Supervisor::give_up(Failed failed) {
  if (failed.kind != Kind::bad_input) failed.kind = Kind::given_up;
  close();
  post_.to_coordinator(failed);
  if (!given_up_) given_up_ = std::move(failed);
}

void Supervisor::log(const char* name, const Failed& about, std::string detail) {
  post_.log({name, about.role, about.rank, about.host, about.pid, 0, -1, std::move(detail)});
}

Failed Supervisor::describe_missing(Seat& overdue) {
  constexpr std::size_t max_named = 16;
  std::vector<std::string> names;
  for (std::size_t i = 0; i < placement_.places.size(); ++i) {
    if (has_joined(i)) continue;
    const Place& place = seats_[i].place;
    names.push_back(i < placement_.launched ? fmt::format("{} on {}", place.name(), host_of(place))
                    : placement_.paired_samplers > 0
                        ? place.name()
                        : fmt::format("{} (task {})", place.name(), i + 1 - placement_.launched));
  }
  if (const std::size_t all = names.size(); all > max_named) {
    names.resize(max_named);
    names.push_back(fmt::format("and {} more", all - max_named));
  }
  std::string text = fmt::format("did not join within {} s: {}", config_.cluster.join_seconds, fmt::join(names, ", "));
  if (placement_.task && !placement_.task->hosts.empty()) {
    text += fmt::format(". Of the hosts {}, processes came from {}", placement_.task->hosts, fmt::join(hosts_, ", "));
  }
  text += ". If they are only slow, raise cluster.join_seconds";
  const std::optional<Failed>& cause = restarts_of(overdue).first_cause;
  if (!cause) return {"coordinator", 0, "these " + text};
  Failed failed = *cause;
  failed.reason += ". Then these " + text;
  return failed;
}

}  // namespace troupe
