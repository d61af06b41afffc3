#include <algorithm>
#include <numeric>

#include <fmt/format.h>

#include <troupe/engine/import/verl/sections.hpp>

namespace troupe::verl {
namespace {

/// Carries the largest part of the count that divides `ranks`, and returns it. No such count changes what is learned.
std::int64_t carry_split(Translation& t, const char* key, const PeerSetting& split, std::int64_t ranks) {
  const std::int64_t count = std::gcd(split.count(), ranks);
  t.carry(key, count, {split});
  return count;
}

}  // namespace

void translate_devices(Translation& t) {
  const PeerSetting nodes = t.take({"trainer.nnodes"}, 1), gpus = t.take({"trainer.n_gpus_per_node"}, 8);
  const std::int64_t ranks = nodes.count() * gpus.count();
  t.carry("trainer.ranks", ranks, {gpus, nodes});
  t.carry("cluster.colocate", t.take({"actor_rollout_ref.hybrid_engine"}, true));
  if (nodes.count() > 1) {
    t.assume(
        fmt::format("The job has {} hosts. Name them in cluster.hosts, or start it under a scheduler.", nodes.count()));
  }
  const std::string engine = engine_of(t);
  t.carry("trainer.shard", ranks > 1 ? "full" : "none",
          {t.take({actor("strategy")}, engine.empty() || engine == "dp" ? "fsdp" : engine)});

  const PeerSetting tensors =
      t.take({actor("megatron.tensor_model_parallel_size"), actor("engine.tp"), actor("*.tensor_parallel_size")}, 1);
  const PeerSetting experts =
      t.take({actor("megatron.expert_model_parallel_size"), actor("engine.ep"), actor("*.expert_parallel_size")}, 1);
  const PeerSetting tokens =
      t.take({actor("*ulysses_*parallel_size"), actor("megatron.context_parallel_size"), actor("engine.cp")}, 1);
  const std::int64_t replicas = ranks / carry_split(t, "trainer.tensor_parallel", tensors, ranks);
  carry_split(t, "trainer.expert_parallel", experts, replicas);
  const std::int64_t context_ranks = carry_split(t, "trainer.context_parallel", tokens, replicas);
  const PeerSetting split = t.take({rollout("tensor_model_parallel_size")}, 2);
  t.carry("rollout.workers", ranks / carry_split(t, "rollout.tensor_parallel", split, ranks), {gpus, nodes, split});
  t.carry("rollout.max_sequences", t.take({rollout("max_num_seqs")}));

  const PeerSetting by_tokens = t.take({actor("use_dynamic_bsz")}),
                    most = t.take({actor("ppo_max_token_len_per_gpu")}, 16384),
                    sequences = t.take({actor("ppo_micro_batch_size_per_gpu")});
  if (by_tokens.flag()) {
    t.carry("trainer.micro_batch_tokens", most.count() * context_ranks, {most, by_tokens});
  } else if (sequences.is_set()) {
    const std::int64_t longest = t.take({"data.max_prompt_length"}, 512).count() + response_length(t).count();
    t.carry("trainer.micro_batch_tokens", sequences.count() * longest, {sequences, by_tokens});
  }
  const PeerSetting recomputes = t.take({model("enable_gradient_checkpointing")}, true);
  t.carry("trainer.activation_checkpointing", recomputes.flag() ? Json::array({"layer"}) : Json::array(), {recomputes});
}

}  // namespace troupe::verl
