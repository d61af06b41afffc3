#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/weights/staging.hpp>

namespace troupe {

void Staging::withdraw_all(Channel channel, const Keeps& spared) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(offers_, [&](const auto& offered) {
    return offered.first.first == channel && !(spared && spared(channel, offered.first.second));
  });
}

void Staging::offer(std::shared_ptr<Snapshot> snapshot) {
  const std::scoped_lock lock(mutex_);
  const std::pair key(snapshot->manifest().channel, snapshot->manifest().version);
  offers_[key] = std::move(snapshot);
}

Manifest Staging::publish(Channel channel, std::int64_t version, Snapshot::Kind kind, TensorSources tensors,
                          Origin origin) {
  Manifest manifest{channel, version, pool_->bucket_bytes(), {tensors.begin(), tensors.end()}, {}, origin};
  std::shared_ptr<Snapshot> previous = channel == Channel::sampler ? std::exchange(latest_, {}).lock() : nullptr;
  if (previous && (!previous->retire() || kind != Snapshot::Kind::copied || previous->manifest().origin != origin))
    previous.reset();
  withdraw_all(channel, keeps_);
  const auto snapshot = std::make_shared<Snapshot>(pool_, kind, manifest, std::move(tensors), std::move(previous));
  if (channel == Channel::sampler) latest_ = snapshot;
  offer(snapshot);
  pool_->drop_spare();
  return manifest;
}

std::shared_ptr<Snapshot> Staging::relay(const Manifest& manifest, Sink& sink) {
  if (const auto earlier = sink.relayed.lock()) earlier->revoke();
  TensorSources tensors;
  for (const TensorInfo& tensor : manifest.tensors) tensors.push_back({tensor, std::bind_front(sink.read, tensor)});
  auto snapshot = std::make_shared<Snapshot>(pool_, Snapshot::Kind::relayed, manifest, std::move(tensors));
  sink.relayed = snapshot;
  withdraw_all(manifest.channel);
  offer(snapshot);
  return snapshot;
}

void Staging::withdraw(Channel channel, std::int64_t version) {
  // The buckets of a sampler's version are what the next one needs, unless it is the loader's.
  bool frees = channel != Channel::sampler;
  {
    const std::scoped_lock lock(mutex_);
    const auto offered = offers_.extract({channel, version});
    frees = frees || (!offered.empty() && offered.mapped()->kind() == Snapshot::Kind::streamed);
  }
  if (frees) pool_->drop_spare();
}

std::shared_ptr<Snapshot> Staging::find(Channel channel, std::int64_t version) const {
  const std::scoped_lock lock(mutex_);
  const auto found = offers_.find({channel, version});
  return found == offers_.end() ? nullptr : found->second;
}

Staging::Keeps versions_to_keep(const RunConfig& config, bool has_held_out) {
  return [&config, has_held_out](Channel channel, std::int64_t version) {
    return config.run.deterministic || (has_held_out && channel == Channel::sampler && is_validated(config, version));
  };
}

}  // namespace troupe
