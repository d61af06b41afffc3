#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include <troupe/engine/weights/snapshot.hpp>

namespace troupe {

/// One receiver's links to the processes that it has read from, and the memory that its reads land in. A link stays
/// until its peer fails, because UCX frees little of one that is closed by force.
class Links {
 public:
  /// This callback is told of the first link to each peer.
  using Report = std::function<void(const std::string& peer, const std::string& transports)>;

  /// `own_server` is that of this process.
  Links(std::shared_ptr<ucx::Context> context, std::string own_server, Report report);

  /// Returns the link to a peer, or null if `server` is this process's, whose memory needs no link.
  ucx::Endpoint* to(const std::string& server, const std::string& peer);
  /// Whether the link that was last asked for goes over TCP.
  bool was_tcp() const { return was_tcp_; }
  /// Closes the link, with any reads that are open on it.
  void drop(const std::string& peer);
  /// Unmaps all buckets of a peer. No read may be open on them.
  void unmap(const std::string& peer);
  /// Returns the memory that reads land in, which comes from `pool`. No read may be open when `bytes` grows, or
  /// `on_gpu` changes.
  const ucx::Region& landing(const BucketPool& pool, std::size_t bytes, bool on_gpu);
  /// Unmaps the buckets that the last transfer did not read.
  void tidy();

 private:
  std::shared_ptr<ucx::Context> context_;
  std::string own_server_;
  Report report_;
  std::set<std::string> reported_;
  // The order matters, since a link needs its worker, and may write to the landing until it is closed.
  std::optional<ucx::Worker> worker_;
  std::unique_ptr<ucx::Region> landing_;
  bool lands_on_gpu_ = false, was_tcp_ = false;
  std::map<std::string, ucx::Endpoint> links_;
};

}  // namespace troupe
