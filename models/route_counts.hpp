#pragma once

#include <span>

#include <troupe/io/formats/wire.hpp>
#include <troupe/models/spec.hpp>

namespace troupe {

/// What the routers of some passes have done.
struct RouteCounts {
  /// It counts the rows that each expert of each layer has got.
  std::vector<std::int64_t> loads;
  /// Among the rows and layers that had a route to replay, the router would have chosen other experts for `differing`.
  std::int64_t replayed = 0, differing = 0;

  /// Counts the rows of a pass, whose routers have made the choices `own`. `given` has any routes that it replayed.
  void add(const RoutingSpec& routing, std::span<const std::uint16_t> own, std::span<const std::uint16_t> given);
  void add(const RouteCounts& other);

  /// Returns the load of a layer's busiest expert over that of its mean one, as a mean over the layers.
  double peak_load(const RoutingSpec& routing) const;
  /// Returns the fraction of the experts that got no row.
  double idle_share() const;

  TROUPE_WIRE(loads, replayed, differing)
};

}  // namespace troupe
