#pragma once

#include <map>
#include <string>
#include <vector>

#include <troupe/engine/weights/manifest.hpp>

namespace troupe {

/// A checkpoint engine, by its role's name.
struct Peer {
  std::string name;
  /// It is what machine_id() gives.
  std::string machine;

  TROUPE_WIRE(name, machine)
};

/// A receiver asks where to get a version, once there is one newer than this.
struct Seek {
  Peer receiver;
  Channel channel = Channel::sampler;
  std::int64_t newer_than = -1;
  /// It can pass the version on.
  bool relays = false;
  /// A relay has failed it.
  bool from_source = false;
  /// It wants the oldest such version, and not the newest.
  bool oldest = false;

  TROUPE_WIRE(receiver, channel, newer_than, relays, from_source, oldest)
};

/// The versions of a channel that stay on offer. At first all do.
struct Retain {
  Channel channel = Channel::sampler;
  std::int64_t from = 0;
  std::vector<std::int64_t> also;

  TROUPE_WIRE(channel, from, also)
};

/// Decides whom each receiver of one channel reads from. The receivers of a version form a binary tree under its
/// sources in the order in which they ask, and each relays a bucket as soon as it has it. So each source sends two
/// copies however many they are, and the last has the version a few buckets after the first.
class Routes {
 public:
  struct Route {
    std::string receiver;
    std::int64_t version;
    /// The holders are one relay, or all the sources.
    std::vector<std::string> holders;
    bool is_source;
  };

  /// Notes that one of `count` sources has its share. With the last the version is on offer, and this returns the
  /// routes of those who have waited for it.
  std::vector<Route> announce(Manifest manifest, Peer source, std::size_t index = 0, std::size_t count = 1);
  /// Returns one route, or none if the receiver has to wait.
  std::vector<Route> seek(const Seek& seek);
  /// Notes that this receiver has all of that version.
  void whole(const std::string& name, std::int64_t version);
  /// Nobody is sent to this receiver any more.
  void remove(const std::string& name);
  void retain(Retain rule) { rule_ = std::move(rule); }
  /// Forgets the versions that are not retained, and returns each with all who hold it.
  std::map<std::int64_t, std::vector<std::string>> take_withdrawn();

  const Manifest& manifest(std::int64_t version) const { return offers_.at(version).manifest; }
  std::size_t versions() const { return offers_.size() + shares_.size(); }

 private:
  struct Holder {
    Peer peer;
    int depth = 0, readers = 0;
    bool whole = false;
  };

  struct Offer {
    Manifest manifest;
    std::vector<std::string> sources;
    /// The first stands for all sources.
    std::vector<Holder> holders;
  };

  bool retains(std::int64_t version) const;
  static Route route(Offer& offer, const Seek& seek);

  Retain rule_;
  std::map<std::int64_t, Offer> offers_;
  /// They wait here by version and index, until all are there.
  std::map<std::int64_t, std::map<std::size_t, std::pair<Manifest, Peer>>> shares_;
  /// It has at most one of each receiver.
  std::vector<Seek> waiting_;
};

}  // namespace troupe
