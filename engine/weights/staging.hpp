#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include <troupe/engine/weights/sink.hpp>
#include <troupe/engine/weights/snapshot.hpp>

namespace troupe {

struct RunConfig;

/// What one role has to offer: versions on each channel, and the buckets for them. Any thread may use it.
///
/// A reader holds one snapshot at a time, so beside those on offer there is at most one per reader.
class Staging {
 public:
  /// Whether a version stays on offer beside later ones, until it is withdrawn.
  using Keeps = std::function<bool(Channel, std::int64_t version)>;

  explicit Staging(std::shared_ptr<BucketPool> pool, Keeps keeps = {})
      : pool_(std::move(pool)), keeps_(std::move(keeps)) {}

  /// Offers a version, and never waits for a reader. Unless it is kept, the version before is withdrawn first: if no
  /// reader holds it, its buckets are the ones that get used. But once a reader has asked for changes, it stays until
  /// those have been worked out.
  Manifest publish(Channel channel, std::int64_t version, Snapshot::Kind kind, TensorSources tensors,
                   Origin origin = Origin::host);
  /// Offers a version that is about to arrive in `sink`, in place of whatever was offered from there.
  std::shared_ptr<Snapshot> relay(const Manifest& manifest, Sink& sink);
  /// Readers that have started on that version keep it.
  void withdraw(Channel channel, std::int64_t version);

  /// Returns the snapshot of that version, or null if it is not on offer.
  std::shared_ptr<Snapshot> find(Channel channel, std::int64_t version) const;
  bool keeps(Channel channel, std::int64_t version) const { return keeps_ && keeps_(channel, version); }
  BucketPool& pool() const { return *pool_; }

 private:
  void withdraw_all(Channel channel, const Keeps& spared = {});
  void offer(std::shared_ptr<Snapshot> snapshot);

  std::shared_ptr<BucketPool> pool_;
  Keeps keeps_;
  mutable std::mutex mutex_;
  std::map<std::pair<Channel, std::int64_t>, std::shared_ptr<Snapshot>> offers_;
  /// It is the last that was published for the samplers. One thread publishes those.
  std::weak_ptr<Snapshot> latest_;
};

/// Returns the versions that a deterministic step or a pass over the held-out prompts may ask for by number. `config`
/// must outlive it.
Staging::Keeps versions_to_keep(const RunConfig& config, bool has_held_out);

}  // namespace troupe
