#pragma once

#include <troupe/engine/import/translation.hpp>

/// Each function translates the settings of one subject. The names and the defaults are those of verl 0.10.
namespace troupe::verl {

inline std::string actor(const char* name) { return std::string("actor_rollout_ref.actor.") + name; }
inline std::string model(const char* name) { return std::string("actor_rollout_ref.model.") + name; }
inline std::string rollout(const char* name) { return std::string("actor_rollout_ref.rollout.") + name; }

/// One of verl's steps samples a batch, and makes an update for each mini-batch. One of ours is one update.
struct Batches {
  PeerSetting prompts, mini_batch;
  std::int64_t updates;
};

inline PeerSetting response_length(Translation& translation) {
  return translation.take({"data.max_response_length", rollout("response_length")}, 512);
}

inline PeerSetting aggregation(Translation& translation) {
  return translation.take({actor("loss_agg_mode")}, "token-mean");
}

/// Returns what trains the job's model, such as "megatron" or "veomni". It is empty if the job leaves that to FSDP.
std::string engine_of(Translation& translation);
/// Tells the user that a setting counts here although verl ignores it. `what_verl_does` follows the word "verl".
void assume_meant(Translation& translation, const PeerSetting& setting, std::string_view what_verl_does);

void translate_optimizer(Translation& translation, const Batches& batches);
/// The critic has the actor's batches and optimizer here, so each setting in which verl's differs is missing.
void compare_critic_with_actor(Translation& translation, const Batches& batches);
void translate_algorithm(Translation& translation, const Batches& batches);
void translate_reward(Translation& translation);
void translate_tools(Translation& translation);
void translate_devices(Translation& translation);
/// Gives a verdict on the settings that no key stands for.
void judge_the_rest(Translation& translation);

}  // namespace troupe::verl
