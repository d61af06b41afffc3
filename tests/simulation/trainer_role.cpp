#include <bit>

#include "roles.hpp"
#include <troupe/engine/config/derived.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/io/net/collectives.hpp>

namespace troupe::simulation {
namespace {

/// Unlike a sum, and like one of floats, it depends on the order.
Weights mix(Weights a, Weights b) { return random_bits({static_cast<std::int64_t>(a), static_cast<std::int64_t>(b)}); }

}  // namespace

TrainerRole::TrainerRole(Head& head, Process& own, const Failed& identity)
    : WorkerRole(head, own, identity),
      mesh_(run_.config.trainer, identity.rank),
      model_(run_.config),
      version_(head.start.state.position.step) {
  world_.send_and_repeat(*this, head_,
                         [this] { head_.join({"trainer", identity_.rank, identity_.incarnation}, *this); });
}

void TrainerRole::to_coordinator(const Coordinator::Message& message) {
  world_.send_and_repeat(*this, head_, [this, message] { head_.handle(message); });
}

void TrainerRole::announce(const Announce& announce) {
  world_.send(*this, head_, [this, announce] { head_.tracker.handle(announce); });
}

void TrainerRole::handle(std::variant<Load, Batch, Save, Halt> message) {
  if (auto* batch = std::get_if<Batch>(&message)) mailbox_.emplace_back(std::move(*batch));
  if (auto* save = std::get_if<Save>(&message)) mailbox_.emplace_back(std::move(*save));
  if (std::holds_alternative<Halt>(message)) {
    halted_ = true;
    mailbox_.emplace_back(Halt{});
    world_.timer(*this, gather_grace_seconds, [this] {
      gathering_ = false;
      work();
    });
  }
  if (std::holds_alternative<Load>(message)) {
    pull({trainer_channel(identity_.rank % mesh_.shares())}, model_, [this](std::int64_t version) {
      if (halted_) return;
      run_.check(version, model_.whole());
      loaded_ = true;
      to_coordinator(Ready{"trainer", identity_.rank, identity_.incarnation});
      work();
    });
  }
  work();
}

void TrainerRole::work() {
  while (!mailbox_.empty() && !busy_ && !gathering_ && !ended) {
    if (!loaded_ && !std::holds_alternative<Halt>(mailbox_.front())) {
      // What needs the weights waits for them.
      if (!std::holds_alternative<Halt>(mailbox_.back())) return;
      mailbox_.pop_back();
      return to_coordinator(Stopped{identity_.rank});
    }
    const auto message = std::move(mailbox_.front());
    mailbox_.pop_front();
    if (std::holds_alternative<Halt>(message)) to_coordinator(Stopped{identity_.rank});
    if (const auto* batch = std::get_if<Batch>(&message); batch != nullptr && !halted_) compute(*batch);
    const auto* save = std::get_if<Save>(&message);
    if (save == nullptr) continue;
    if (save->state.position.step != version_) {
      require(halted_, "a checkpoint is of the step that the trainers have");
      return fail(Failed::Kind::error, "it was stopped at another step");
    }
    announce(publish(Channel::disk, version_, save->in_place ? Snapshot::Kind::streamed : Snapshot::Kind::copied,
                     model_, identity_.rank, mesh_.shares()));
    to_coordinator(*save);
  }
}

void TrainerRole::measure(const Batch& batch) {
  if (identity_.rank == 0 && batch.last) to_coordinator(StepReport{.step = version_, .held_out = true});
}

void TrainerRole::compute(const Batch& batch) {
  require(batch.step == version_ + 1, "a trainer gets one step at a time");
  if (batch.held_out) return measure(batch);
  publishes_ = batch.publish;
  double seconds = 0;
  for (const Group& group : batch.groups) {
    for (const Trajectory& sample : group.samples) {
      for (const std::int32_t token : sample.tokens) gradient_ = mix(gradient_, token);
      gradient_ = mix(gradient_, std::bit_cast<Weights>(sample.advantage));
      seconds += run_.scenario.train_seconds * static_cast<double>(sample.tokens.size());
    }
  }
  busy_ = true;
  world_.timer(*this, seconds, [this, seconds, last = batch.last] {
    busy_ = false;
    run_.account(&Result::trainer_seconds, seconds);
    to_coordinator(Pulse{});
    gathering_ = last && !halted_;
    for (std::int64_t to = 0; gathering_ && to < run_.config.trainer.ranks; ++to) {
      TrainerRole& other = *head_.trainers.at(to);
      world_.send(*this, other, [&other, step = version_ + 1, rank = identity_.rank, gradient = gradient_] {
        other.gradients_[step][rank] = gradient;
        other.finish_step_if_summed();
      });
    }
    work();
  });
}

void TrainerRole::finish_step_if_summed() {
  const RunConfig& config = run_.config;
  if (!gathering_ || std::ssize(gradients_[version_ + 1]) < config.trainer.ranks) return;
  gathering_ = false;
  gradient_ = 0;
  if (const auto offered = streamed_.lock()) offered->revoke();
  // The last rank that read the first weights from here has sent its gradient by now.
  Weights weights = model_.whole();
  const auto summed = gradients_.extract(++version_);
  for (const auto& [rank, gradient] : summed.mapped()) weights = mix(weights, gradient);
  model_.fill(weights);
  run_.made(version_, weights);
  StepReport report{.step = version_};
  report.published = publishes_;
  if (report.published) {
    const bool streams = streams_version(config, staging_->keeps(Channel::sampler, version_));
    announce(publish(Channel::sampler, version_, streams ? Snapshot::Kind::streamed : Snapshot::Kind::copied, model_,
                     identity_.rank, config.trainer.ranks));
    if (streams) streamed_ = staging_->find(Channel::sampler, version_);
  }
  if (identity_.rank == 0) to_coordinator(report);
  work();
}

}  // namespace troupe::simulation
