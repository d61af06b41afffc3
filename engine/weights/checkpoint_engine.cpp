#include <troupe/engine/weights/checkpoint_engine.hpp>

namespace troupe {

CheckpointEngine::CheckpointEngine(Peer self, std::shared_ptr<Staging> staging, std::shared_ptr<ucx::Context> context,
                                   double timeout_seconds, Post& post)
    : self_(std::move(self)),
      staging_(std::move(staging)),
      timeout_seconds_(timeout_seconds),
      post_(post),
      lender_(std::make_shared<Lender>(*staging_)),
      links_(std::move(context), staging_->pool().server(),
             [this](const std::string& holder, const std::string& transports) {
               post_.log("link", -1, fmt::format("weights from {} over {}", holder, transports), {});
             }) {}

void CheckpointEngine::pull(const Pull& order, std::shared_ptr<Sink> sink) {
  ensure(!sink_, "a role pulls one version at a time");
  pull_ = order;
  sink_ = std::move(sink);
  // The checkpoint writer should depend on no sampler, and a rank that takes only its share has no relay to read from.
  seek(order.newer_than, /*from_source=*/!sink_->read);
}

void CheckpointEngine::handle(Message message, double now) {
  now_ = now;
  std::visit([this](auto& content) { on(std::move(content)); }, message);
}

bool CheckpointEngine::work(double now) {
  now_ = now;
  while (auto answer = lender_->next_answer()) post_.to_peer(answer->first, std::move(answer->second));
  if (holders_.empty() || !transfer_->has_work()) return false;
  post_.wake();
  const std::size_t holder = transfer_->holder(), buckets = transfer_->finished_buckets();
  try {
    transfer_->advance();
  } catch (const PeerError& error) {
    turn_to_source(error.what());
    return true;
  }
  if (transfer_->whole()) {
    finish();
    return true;
  }
  if (!pull_.keeps_mapped && transfer_->finished_buckets() > buckets) links_.tidy();
  if (transfer_->holder() != holder) release(route_.holders[holder]);
  ask_ahead();
  return true;
}

void CheckpointEngine::on(const Open& open) {
  lender_->ask(open);
  post_.wake();
}

void CheckpointEngine::on(const Release& release) {
  // Another reader may have waited for its turn.
  post_.wake();
  if (const auto served = lender_->release(release.reader)) {
    post_.log("served", served->version, "to " + release.reader, {{"bytes", static_cast<double>(served->bytes)}});
  }
}

void CheckpointEngine::on(Withdraw withdraw) { staging_->withdraw(withdraw.channel, withdraw.version); }

void CheckpointEngine::on(const Gone& gone) {
  on(Release{gone.peer});
  if (holders_.contains(gone.peer)) lose_holder(gone.peer);
  links_.drop(gone.peer);
}

void CheckpointEngine::seek(std::int64_t newer_than, bool from_source) {
  post_.to_tracker(Seek{self_, pull_.channel, newer_than, sink_->read != nullptr, from_source, pull_.oldest});
}

void CheckpointEngine::on(Route route) {
  route_ = std::move(route);
  // What has arrived of the same version stays, so that those who read from here can go on too.
  if (!transfer_ || transfer_->manifest().version != route_.manifest.version) {
    if (sink_->prepare) sink_->prepare(route_.manifest.tensors);
    transfer_ = std::make_unique<Transfer>(route_.manifest, sink_, *staging_, links_, timeout_seconds_, pull_.base);
    started_ = now_;
    post_.wake();
  }
  if (!route_.lost.empty()) return lose_holder(route_.lost);
  holders_ = {route_.holders.begin(), route_.holders.end()};
  // Otherwise the sources that are read last could have moved on by then.
  for (std::size_t i = 0; i < holders_.size() && holders_.size() > 1; ++i) ask(i, {no_bucket, 0});
  transfer_->read_from(route_.holders);
  ask_ahead();
}

void CheckpointEngine::ask_ahead() {
  while (const auto next = transfer_->next_to_open()) ask(transfer_->holder(), *next);
}

void CheckpointEngine::ask(std::size_t holder, Transfer::Ask what) {
  post_.to_peer(route_.holders[holder],
                Open{self_.name, attempt_, route_.manifest.channel, route_.manifest.version, what.bucket, what.finished,
                     pull_.always_takes_changes || links_.was_tcp() ? pull_.base : -1, what.skips});
}

void CheckpointEngine::on(Opened opened) {
  if (opened.attempt != attempt_) return;
  if (!opened.gone) {
    transfer_->opened(std::move(opened.bucket));
    return post_.wake();
  }
  leave_holders();
  // A source keeps a version for a reader that has started on it, so a slow one gets its turn there.
  seek(route_.is_source ? route_.manifest.version : pull_.newer_than, /*from_source=*/!route_.is_source);
}

void CheckpointEngine::release(const std::string& holder) {
  holders_.erase(holder);
  post_.to_peer(holder, Release{self_.name});
  // Its buckets may be freed now, and would take up memory for as long as they were mapped here.
  if (!pull_.keeps_mapped) links_.unmap(holder);
}

void CheckpointEngine::leave_holders() {
  transfer_->leave_holders();
  while (!holders_.empty()) release(std::string(*holders_.begin()));
  ++attempt_;
}

void CheckpointEngine::lose_holder(const std::string& holder) {
  turn_to_source(fmt::format("{} was lost while it sent version {}", holder, route_.manifest.version));
}

void CheckpointEngine::turn_to_source(const std::string& why) {
  if (route_.is_source) throw PeerError("{}", why);
  post_.log("rerouted", route_.manifest.version, why, {});
  leave_holders();
  seek(pull_.newer_than, /*from_source=*/true);
}

void CheckpointEngine::finish() {
  const Manifest& manifest = route_.manifest;
  const std::vector<std::string>& from = route_.holders;
  post_.log("pulled", manifest.version, "from " + from.front() + (from.size() > 1 ? " to " + from.back() : ""),
            {{"bytes", static_cast<double>(transfer_->bytes_read())}, {"seconds", now_ - started_}});
  leave_holders();
  transfer_.reset();
  sink_.reset();
  links_.tidy();
  post_.to_tracker(Whole{self_.name, manifest.channel, manifest.version});
  post_.pulled(manifest.version);
}

}  // namespace troupe
