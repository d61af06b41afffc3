#pragma once

#include <troupe/io/formats/wire.hpp>
#include <troupe/io/net/collectives.hpp>
#include <troupe/models/spec.hpp>

/// On GPUs, only the computing stream waits for a tensor-parallel sum. Sharding and context parallelism make the host
/// wait once a layer, and expert parallelism at each of its exchanges.
namespace troupe {

/// A rank, and its groups in the Mesh. A group of one is null.
struct RankGroups {
  std::int64_t rank = 0;
  std::unique_ptr<Collectives> replicas, tp_group, cp_group, ep_group, expert_replicas;

  /// Returns the other replicas that have this parameter.
  Collectives* replicas_of(const ParameterSpec& parameter) const {
    return (parameter.experts > 0 && ep_group ? expert_replicas : replicas).get();
  }

  /// Waits for all ranks, and returns their `sums`, joined by Sums::add() in one order. So all come to the same
  /// decisions.
  template <class Sums>
  Sums join(Sums sums) const {
    for (Collectives* group : {tp_group.get(), replicas.get()}) {
      if (group == nullptr) continue;
      const std::vector<std::string> all = group->gather(wire::encode(sums));
      sums = wire::decode<Sums>(all.front());
      for (const std::string& other : std::span(all).subspan(1)) sums.add(wire::decode<Sums>(other));
    }
    return sums;
  }
};

}  // namespace troupe
