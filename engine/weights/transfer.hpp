#pragma once

#include <deque>
#include <optional>
#include <span>
#include <string>

#include <troupe/engine/weights/links.hpp>
#include <troupe/engine/weights/staging.hpp>

namespace troupe {

/// Pulls one version into a sink, a bucket at a time. Only bytes whose checksum holds reach the sink.
///
/// The next bucket is opened while this one is read. A bucket on this host is checked and stored straight from the
/// holder's memory; from any other, or from another process's GPU, several slices are on their way while one is stored.
class Transfer {
 public:
  /// What arrives is offered in `staging` at once, if the sink can relay. `links` must outlive it. A holder that sends
  /// nothing for `timeout_seconds` has failed. Changes may come for a `base` from 0 up, which is the version of the
  /// sink's base.
  Transfer(Manifest manifest, std::shared_ptr<Sink> sink, Staging& staging, Links& links, double timeout_seconds,
           std::int64_t base = -1);
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() { leave_holders(); }

  /// Reads the buckets that are still missing from one relay, or from the sources, one after the other.
  void read_from(std::vector<std::string> holders);
  /// Ends all reading from them. Their buckets may change after this.
  void leave_holders();
  /// Returns the holder whose turn it is. The version must not be whole yet.
  std::size_t holder() const { return holder_of(finished_); }

  /// It counts buckets as the holder does.
  struct Ask {
    std::size_t bucket, finished;
    bool skips = false;
  };
  /// Returns a bucket to ask the current holder for, unless enough are asked for.
  std::optional<Ask> next_to_open();
  /// Takes the holder's answers, in the order in which the buckets were asked for.
  void opened(OpenBucket bucket) { open_.push_back(std::move(bucket)); }

  bool has_work() const { return !open_.empty(); }
  /// Reads for a few milliseconds, or up to the end of a bucket. Throws PeerError, naming the holder, if that fails.
  void advance();

  const Manifest& manifest() const { return manifest_; }
  std::size_t finished_buckets() const { return finished_; }
  std::size_t bytes_read() const { return bytes_read_; }
  bool whole() const { return finished_ == layout_.size(); }

 private:
  std::size_t holder_of(std::size_t bucket) const;
  const std::string& holder_name() const { return holders_[holder()]; }
  std::vector<std::size_t> wanted_slices(std::size_t bucket) const;
  void finish_bucket();
  /// These two say whether they have reached the end of the first open bucket.
  bool read_slices(ucx::Endpoint& link, const std::vector<std::size_t>& wanted);
  bool read_changes(ucx::Endpoint* link, const std::byte* mapped);
  /// Whether the oldest open read has ended, after a short wait.
  bool await_read(ucx::Endpoint& link);
  void store_changed(std::size_t slice) const;
  /// `place_of` takes a position among `indices`, which are slices of the first open bucket.
  void store_all(std::span<const std::size_t> indices,
                 const std::function<const std::byte*(std::size_t)>& place_of) const;
  /// Stores a slice, and works out the checksum of the bytes, unless that is given.
  void store(std::size_t index, const std::byte* bytes, std::optional<std::uint64_t> checksum = {}) const;

  Manifest manifest_;
  BucketLayout layout_;
  std::shared_ptr<Sink> sink_;
  std::shared_ptr<Snapshot> relay_;
  const BucketPool& pool_;
  Links& links_;
  double timeout_seconds_;
  std::int64_t base_;
  std::size_t largest_slice_ = 0, bytes_read_ = 0;

  std::vector<std::string> holders_;
  std::deque<OpenBucket> open_;
  /// The first two count buckets, and the next three count slices of the first open bucket.
  std::size_t finished_ = 0, asked_ = 0;
  std::size_t stored_ = 0, landed_ = 0, started_ = 0;
  double waited_seconds_ = 0;
  /// The changes of the first open bucket land here.
  Bucket changes_;
};

}  // namespace troupe
