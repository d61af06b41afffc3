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

void translate_algorithm(Translation& translation, const Batches& batches);
void translate_reward(Translation& translation);
void translate_tools(Translation& translation);
void translate_devices(Translation& translation);
/// Gives a verdict on the settings that no key stands for.
void judge_the_rest(Translation& translation);

}  // namespace troupe::verl
