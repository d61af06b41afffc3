#include "roles.hpp"
#include <troupe/engine/stages/stage_work.hpp>

namespace troupe::simulation {

WriterRole::WriterRole(Head& head, Process& own) : EngineRole(head, own, {"checkpoint_writer"}), model_(run_.config) {
  model_.sink->read = nullptr;
}

void WriterRole::write(const Save& save) {
  if (!run_.checkpoint || run_.checkpoint->state.position.step != save.state.position.step) {
    return pull_next(save, {save.state});
  }
  world_.post(*this, head_, [this, save] { head_.handle(Saved{save.id}); });
}

void WriterRole::pull_next(const Save& save, StoredCheckpoint draft) {
  const std::size_t done = draft.weights.size();
  const std::int64_t step = save.state.position.step;
  const std::vector<std::int64_t> older = save.state.stored_versions();
  if (done > older.size()) {
    return world_.timer(*this, run_.scenario.write_seconds, [this, save, draft, step] {
      run_.checkpoint = draft;
      world_.send(*this, head_, [this, step] { head_.tracker.handle(Retain{Channel::disk, step + 1}); });
      write(save);
    });
  }
  const std::int64_t wanted = done == 0 ? step : older[done - 1];
  pull({done == 0 ? Channel::disk : Channel::sampler, wanted - 1, /*oldest=*/true}, model_,
       [this, save, wanted, draft = std::move(draft)](std::int64_t version) mutable {
         require(version == wanted, "a version stays on offer until it is saved");
         run_.check(version, draft.weights[version] = model_.whole());
         pull_next(save, draft);
       });
}

Head::Head(Run& own_run, Process& own, Owner owner)
    : Actor(own),
      run(own_run),
      start(run.rewind()),
      tracker([this](const std::string& name, const std::variant<Route, Withdraw, Gone>& message) {
        EngineRole& engine = *engines.at(name);
        run.world.send(*this, engine, [&engine, message] {
          std::visit([&](const auto& content) { engine.handle(content); }, message);
        });
      }),
      owner_(std::move(owner)),
      coordinator_({.config = run.config,
                    .train = run.train,
                    .held_out = run.held_out,
                    .start = start.state,
                    .validated = {run.validated_step()},
                    .supervised = true,
                    .picks = run.pick_reader()},
                   *this, run.world.now()) {
  writer_ = &run.world.make<WriterRole>(*this, process);
  auto& loader = run.world.make<EngineRole>(*this, process, Failed{"loader"});
  const auto offer = [&](Channel channel, std::int64_t version, Weights weights) {
    Model file(run.config);
    file.fill(weights);
    tracker.handle(loader.publish(channel, version, Snapshot::Kind::streamed, file));
  };
  for (const auto& [version, weights] : start.weights) offer(Channel::sampler, version, weights);
  for (std::int64_t share = 0; share < Mesh(run.config.trainer, 0).shares(); ++share) {
    offer(trainer_channel(share), start.state.position.step, start.weights.rbegin()->second);
  }
  for (const RoleSpec& role : run.roles) {
    if (!role.model.empty()) offer(channel_of(run.roles, role.name), 0, Run::weights_of(role));
    if (role.kind == RoleKind::reward) run.world.make<CalledRole>(*this, process, Failed{role.name});
  }
  if (run.scenario.episodes_at_once > 0) gateway = &run.world.make<GatewayRole>(*this);
  tick();
}

void Head::tick() {
  run.world.timer(*this, Coordinator::tick_seconds, [this] {
    coordinator_.tick(run.world.now());
    tick();
  });
}

void Head::handle(Coordinator::Message message) {
  coordinator_.handle(std::move(message), run.world.now());
  require(coordinator_.ledger().size() <= run.max_prompts_in_flight(), "the prompts in flight are bounded");
}

void Head::join(const Joined& joined, WorkerRole& worker) {
  if (auto* trainer = dynamic_cast<TrainerRole*>(&worker)) {
    trainers[joined.rank] = trainer;
  } else if (auto& known = workers_[{joined.role, joined.rank}]; joined.incarnation >= known.first) {
    known = {joined.incarnation, &worker};
  }
  handle(joined);
}

void Head::lose(const Process& lost) {
  for (const auto& [name, engine] : engines) {
    if (&engine->process == &lost && !ended) tracker.handle(Gone{name});
  }
}

void Head::end() {
  ended = true;
  for (const auto& [name, engine] : engines) engine->ended = true;
}

void Head::to_sampler(std::int64_t rank, std::variant<Task, Cancel, Published> message) {
  auto& sampler = dynamic_cast<SamplerRole&>(*workers_.at({sampler_role, rank}).second);
  if (gateway == nullptr || std::holds_alternative<Published>(message)) {
    return run.world.post(*this, sampler, [&sampler, message = std::move(message)] {
      std::visit([&](const auto& content) { sampler.handle(content); }, message);
    });
  }
  run.world.send(*this, *this, [this, rank, &sampler, message = std::move(message)] {
    if (const auto* task = std::get_if<Task>(&message)) return gateway->assign({*task, rank}, sampler);
    gateway->handle(std::get<Cancel>(message));
  });
}

void Head::to_trainer(std::int64_t rank, std::variant<Load, Batch, Save, Halt> message) {
  if (run.config.cluster.colocate && run.scenario.faults == 0 && std::holds_alternative<Batch>(message)) {
    for (const auto& [name, worker] : workers_) {
      const auto* sampler = dynamic_cast<const SamplerRole*>(worker.second);
      require(sampler == nullptr || sampler->is_idle(), "colocated roles take turns");
    }
  }
  TrainerRole& trainer = *trainers.at(rank);
  run.world.send(*this, trainer, [&trainer, message = std::move(message)] { trainer.handle(message); });
}

void Head::to_worker(const std::string& role, std::int64_t rank, CalledRole::Call call) {
  auto& worker = dynamic_cast<CalledRole&>(*workers_.at({role, rank}).second);
  run.world.send(*this, worker, [&worker, call = std::move(call)] { worker.handle(call); });
}

void Head::to_writer(Save save) {
  run.world.send(*this, *writer_, [this, save = std::move(save)] { writer_->write(save); });
}

void Head::to_tracker(Retain retain) {
  run.world.send(*this, *this, [this, retain = std::move(retain)] {
    tracker.handle(retain);
    const auto needed = 2 * static_cast<std::size_t>(run.config.sync.max_staleness.value_or(0) + 1) + 2;
    // The trainers are a few steps ahead of a rule that was held up.
    require(run.world.unreliable || run.world.now() < run.scenario.faulty_seconds + 5 ||
                tracker.versions(Channel::sampler) <= needed + 1,
            "the versions on offer are bounded");
  });
}

void Head::to_monitor(std::variant<Event, StepRecord, HeldOutRecord, Status> message) {
  const auto log = [this](const auto& record, std::int64_t step) {
    run.log(record);
    if (run.roles.first(RoleKind::listener) == nullptr) return;
    run.world.send(*this, *this, [this, step] { handle(RunEvent{.step = step}); });
  };
  if (const auto* step = std::get_if<StepRecord>(&message)) log(*step, step->report.step);
  if (const auto* pass = std::get_if<HeldOutRecord>(&message)) log(*pass, pass->groups.front().task.step);
  const auto* event = std::get_if<Event>(&message);
  if (event != nullptr && event->name == "failed") run.has_failed = true;
  if (event != nullptr && event->detail.find("stalled") != std::string::npos) {
    require(has_lost_group, "a job stalls only for a group that hangs");
  }
}

void Head::to_owner(std::variant<Failed, Wished, Stopping, Outcome> message) {
  run.world.send(*this, *this, [this, message = std::move(message)] { owner_(message); });
}

}  // namespace troupe::simulation
