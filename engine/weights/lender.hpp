#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>

#include <troupe/engine/weights/staging.hpp>

namespace troupe {

inline constexpr std::uint64_t no_bucket = UINT64_MAX;

/// A reader asks for a bucket. It asks for them in order, a few ahead of the one that it reads.
struct Open {
  std::string reader;
  /// This number rises whenever the reader turns to a holder. What it held under an earlier one is let go.
  std::int64_t attempt = 0;
  Channel channel = Channel::sampler;
  std::int64_t version = 0;
  /// With `no_bucket` it only has the version kept, until it gets to this holder.
  std::uint64_t bucket = 0;
  /// It has finished with the buckets before this one.
  std::uint64_t finished = 0;
  /// From 0 up, it would rather have the changes since this version.
  std::int64_t base = -1;
  /// It wants nothing of this bucket, and gets an empty answer.
  bool skips = false;

  TROUPE_WIRE(reader, attempt, channel, version, bucket, finished, base, skips)
};

struct Opened {
  std::int64_t attempt = 0;
  /// The holder has moved on to a newer version.
  bool gone = false;
  OpenBucket bucket;

  TROUPE_WIRE(attempt, gone, bucket)
};

/// Lends one role's buckets to their readers, and holds each until its reader has finished with it.
class Lender {
 public:
  struct Served {
    std::int64_t version;
    std::size_t bytes;
  };

  /// `staging` must outlive it.
  explicit Lender(const Staging& staging) : staging_(staging) {}

  void ask(const Open& open);
  /// Opens a bucket that was asked for and is there, and says for which reader. Readers take turns.
  std::optional<std::pair<std::string, Opened>> next_answer();
  /// Ends a reader's loan. Returns nothing if the reader got no bytes.
  std::optional<Served> release(const std::string& reader);

 private:
  struct Loan {
    std::int64_t attempt = 0;
    std::shared_ptr<Snapshot> snapshot;
    std::map<std::size_t, Bucket> held;
    std::size_t bytes = 0;
  };

  /// The loader fills buckets for each share by itself. So that they do not grow with the ranks, it serves two at a
  /// time.
  bool must_wait(const Open& open) const;

  const Staging& staging_;
  std::map<std::string, Loan> loans_;
  std::deque<Open> asked_;
};

}  // namespace troupe
