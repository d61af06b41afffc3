#include "job.hpp"

#include <csignal>

namespace troupe::simulation {

Job::Job(Run& run)
    : Actor(run.world.make<Process>()),
      run_(run),
      world_(run.world),
      placement_(place_on_hosts(run.config)),
      supervisor_(run.config, placement_, *this) {
  placement_.launched = run.scenario.scheduled ? 0 : placement_.places.size();
  for (std::size_t i = placement_.launched; i < placement_.places.size(); ++i) spawn(i, 0);
  coordinate();
  tick();
}

void Job::tick() {
  supervisor_.tick(world_.now());
  world_.timer(*this, 0.25, [this] { tick(); });
}

void Job::coordinate() {
  head_ = &world_.make<Head>(run_, process, std::bind_front(&Job::on, this));
  for (const Place& place : placement_.threads) {
    Thread& thread = threads_[{place.role, place.rank}];
    thread.role = &world_.make<CalledRole>(
        *head_, process, Failed{.role = place.role, .rank = place.rank, .incarnation = thread.incarnation});
  }
  supervisor_.open(world_.now());
  if (halted_) head_->handle(Halt{});
}

void Job::replace(const Failed& failed) {
  const auto found = threads_.find({failed.role, failed.rank});
  if (found == threads_.end()) return supervisor_.lose(failed, world_.now());
  Thread& thread = found->second;
  if (failed.incarnation != thread.incarnation) return;
  ++run_.result.lost_others;
  // Whoever reads its model from it has to go elsewhere.
  thread.role->ended = true;
  head_->tracker.handle(Gone{thread.role->name()});
  ++thread.incarnation;
  if (const auto last = thread.restarts.add(failed, run_.config.cluster.max_restarts)) return to_coordinator(*last);
  thread.role = &world_.make<CalledRole>(
      *head_, process, Failed{.role = failed.role, .rank = failed.rank, .incarnation = thread.incarnation});
}

void Job::on(const std::variant<Failed, Wished, Stopping, Outcome>& message) {
  if (const auto* worker = std::get_if<Failed>(&message)) return replace(*worker);
  supervisor_.close();
  for (const auto& [seat, worker] : members_) {
    world_.send(*this, worker->agent, [worker] {
      if (worker->role != nullptr) worker->role->interrupt();
    });
  }
  const auto* outcome = std::get_if<Outcome>(&message);
  if (outcome == nullptr) return;
  require(outcome->step <= (run_.checkpoint ? run_.checkpoint->state.position.step : 0), "what is reported is saved");
  head_->end();
  if (!outcome->restarts || halted_) return end(*outcome);
  if (const auto given_up = supervisor_.restart_trainers(outcome->failure, world_.now())) return end({0, *given_up});
  ++run_.result.trainer_restarts;
  world_.timer(*this, world_.uniform(0, 1), [this] { coordinate(); });
}

void Job::end(Outcome outcome) {
  outcome_ = std::move(outcome);
  process.alive = false;
  for (Worker* worker : workers_) worker->alive = false;
}

void Job::start(std::size_t seat, std::int64_t incarnation) { spawn(seat, incarnation); }

void Job::spawn(std::optional<std::size_t> index, std::int64_t incarnation) {
  Worker& worker = *workers_.emplace_back(&world_.make<Worker>());
  if (index) worker.place = placement_.places[*index];
  worker.index = index;
  worker.incarnation = incarnation;
  world_.timer(worker.agent, world_.uniform(0.2, 1),
               [this, &worker] { world_.send(worker.agent, *this, [this, &worker] { greet(worker); }); });
}

void Job::greet(Worker& worker) {
  try {
    const std::size_t seat =
        supervisor_.admit({worker.place.role, worker.place.rank, worker.incarnation}, world_.now());
    require(members_.emplace(seat, &worker).second, "a place has one process");
    worker.seat = seat;
    worker.place.rank = supervisor_.place(seat).rank;
    supervisor_.tick(world_.now());
  } catch (const InputError&) {
    ++run_.result.refusals;
    world_.send(*this, worker.agent, [this, &worker] { exit(worker, 2); });
  }
}

void Job::welcome(std::size_t seat) {
  Worker& worker = *members_.at(seat);
  world_.send(*this, worker.agent, [this, &worker, &head = *head_] {
    if (head.ended) return;
    const Failed identity{.role = worker.place.role, .rank = worker.place.rank, .incarnation = worker.incarnation};
    if (identity.role == "rollout") {
      worker.role = &world_.make<SamplerRole>(head, worker, identity);
    } else if (identity.role != trainer_role) {
      worker.role = &world_.make<CalledRole>(head, worker, identity);
    } else {
      require(worker.role == nullptr, "a trainer's process serves one coordinator");
      worker.role = &world_.make<TrainerRole>(head, worker, identity);
    }
  });
}

void Job::dismiss(std::size_t seat, const std::string& /*why*/) {
  const auto member = members_.extract(seat);
  if (member.empty()) return;
  Worker& worker = *member.mapped();
  if (seat < placement_.launched) return exit(worker, -SIGKILL);
  world_.send(*this, worker.agent, [this, &worker] { exit(worker, 1); });
}

void Job::to_coordinator(const Failed& failed) {
  world_.post(*this, *head_, [&head = *head_, failed] { head.handle(failed); });
}

void Job::log(Event event) {
  if (event.name != "lost" || event.role == trainer_role) return;
  ++(event.role == sampler_role ? run_.result.lost_samplers : run_.result.lost_others);
}

void Job::exit(Worker& worker, int status) {
  if (!std::exchange(worker.alive, false)) return;
  // The connection and the parent notice in either order.
  world_.timer(*this, world_.uniform(0, 0.1), [this, &worker] { drop_link(worker); });
  if (!worker.index) return;
  world_.timer(*this, world_.uniform(0, 0.1), [this, &worker, status, index = *worker.index] {
    if (index < placement_.launched)
      return supervisor_.ended(index, worker.incarnation, status, "it ended", world_.now());
    if (status != 2) spawn(index, worker.incarnation + 1);
  });
}

void Job::drop_link(Worker& worker) {
  if (!std::exchange(worker.linked, false)) return;
  head_->lose(worker);
  if (!worker.seat) return;
  supervisor_.lose({worker.place.role, worker.place.rank, "lost", Failed::Kind::lost, worker.incarnation},
                   world_.now());
}

void Job::suspend(Worker& worker, bool Process::* condition) {
  if (std::exchange(worker.*condition, true)) return;
  const double timeout = run_.config.cluster.timeout_seconds, seconds = world_.uniform(0, 2 * timeout);
  world_.timer(*this, seconds, [&worker, condition] {
    worker.*condition = false;
    World::release(worker);
  });
  if (seconds < timeout) return;
  world_.timer(*this, timeout, [this, &worker] { drop_link(worker); });
  // Its parent kills a frozen one. One that is cut off ends by itself.
  world_.timer(*this, timeout + world_.uniform(0, 1), [this, &worker] { exit(worker, worker.frozen ? -SIGKILL : 1); });
}

void Job::strike_code() {
  std::vector<CalledRole*> roles;
  roles.reserve(threads_.size());
  for (const auto& [name, thread] : threads_) roles.push_back(thread.role);
  for (const Worker* worker : workers_) roles.push_back(dynamic_cast<CalledRole*>(worker->role));
  std::erase_if(roles, [](const CalledRole* role) { return role == nullptr || role->ended; });
  if (roles.empty()) return;
  CalledRole& role = *roles[world_.pick(0, std::ssize(roles) - 1)];
  world_.chance(0.5) ? role.hang() : role.fail(Failed::Kind::crash, "its code has thrown");
}

void Job::strike() {
  if (outcome_) return;
  std::erase_if(workers_, [](const Worker* worker) { return !worker->alive; });
  const std::int64_t kind = world_.pick(0, 23);
  if (kind >= 20) return strike_code();
  if (kind == 0) return end({0, {"coordinator", 0, "the whole job was killed"}});
  if (kind == 1 || workers_.empty()) return spawn(std::nullopt, 0);
  if (kind == 2) {
    halted_ = true;
    if (!head_->ended) head_->handle(Halt{SIGTERM});
    return;
  }
  Worker& worker = *workers_[world_.pick(0, std::ssize(workers_) - 1)];
  if (kind < 11) return exit(worker, -SIGKILL);
  if (kind < 18) return suspend(worker, kind < 15 ? &Process::frozen : &Process::cut_off);
  if (worker.role != nullptr && !worker.role->ended) worker.role->fail(Failed::Kind::crash, "its device has failed");
}

}  // namespace troupe::simulation
