#pragma once

#include <troupe/engine/weights/checkpoint_engine.hpp>
#include <troupe/io/net/collectives.hpp>
#include <troupe/models/cache/state.hpp>

namespace troupe {

/// What the first rank of a sampler has the others do.
struct RankOrder {
  enum class Kind : std::uint8_t { report, begin, pull, swap, onload, offload, step };

  static RankOrder step(const StepInput& input, const PagedBatch& batch);
  StepInput input() const { return {tokens, positions, outputs}; }
  PagedBatch batch() const;

  Kind kind = Kind::report;
  /// These are for `begin`, and the next is for `pull`.
  std::int64_t pages = 0, states = 0;
  bool updates_in_place = false;
  Pull pull;
  /// The rest is for `step`. `rows` and `runs` have the words of the batch's.
  std::vector<std::int64_t> tokens, positions, outputs;
  std::vector<std::int32_t> page_table, rows, runs;
  bool allows_chunks = true;

  TROUPE_WIRE(kind, pages, states, updates_in_place, pull, tokens, positions, outputs, page_table, rows, runs,
              allows_chunks)
};

/// The tensor-parallel ranks of one sampler. The first schedules and draws, and the others follow its orders one by
/// one. So all compute the same step with the same version. Its calls throw as those of Collectives do.
class SamplerRanks {
 public:
  /// `host` carries the orders. It carries the activations too, unless there is a group for the `device`.
  SamplerRanks(std::unique_ptr<Collectives> host, std::unique_ptr<Collectives> device)
      : host_(std::move(host)), device_(std::move(device)) {}

  Collectives& tp_group() const { return device_ ? *device_ : *host_; }
  /// Returns what each other rank has given to receive().
  std::vector<std::int64_t> send(const RankOrder& order) const;
  RankOrder receive(std::int64_t report) const;

 private:
  /// The first rank gives the size of its `bytes`, which the others then get.
  std::vector<std::int64_t> meet(std::int64_t number, const std::shared_ptr<std::string>& bytes) const;

  std::unique_ptr<Collectives> host_, device_;
};

}  // namespace troupe
