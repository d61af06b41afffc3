#pragma once

#include <troupe/engine/trajectory/group.hpp>
#include <troupe/kernels/sampling/sampling.hpp>

/// These messages pass between the gateway and the samplers in a run of episodes.
namespace troupe {

/// How one completion is drawn, and where it stops.
struct Sampling {
  std::int64_t max_tokens = 0;
  Distribution distribution;
  std::vector<std::string> stop;
  /// They end it as the model's end tokens do.
  std::vector<std::int32_t> stop_tokens;
  bool ignore_eos = false;
  /// So many of the likeliest tokens are reported beside each that is drawn.
  std::int64_t alternatives = 0;

  TROUPE_WIRE(max_tokens, distribution.temperature, distribution.top_k, distribution.top_p, distribution.min_p, stop,
              stop_tokens, ignore_eos, alternatives)
};

/// The coordinator has the gateway give this task to the sampler of that rank.
struct Assignment {
  Task task;
  std::int64_t sampler = 0;

  TROUPE_WIRE(task, sampler)
};

/// A sampler takes calls for this task from now on, and keeps to weights that suit it. Or it has given up its pages.
struct Hosting {
  std::int64_t task = 0;
  bool has_ended = false;

  TROUPE_WIRE(task, has_ended)
};

/// One call of an episode. It has the whole context, so any sampler that hosts the task can answer it.
struct Generate {
  std::int64_t task = 0, episode = 0, call = 0;
  std::vector<std::int32_t> prompt;
  Sampling sampling;
  /// With a token's place in the completion, it decides that draw.
  std::int64_t seed = 0;
  /// The episode lacks the routes of so many tokens at the end of the prompt.
  std::int64_t unrouted = 0;

  TROUPE_WIRE(task, episode, call, prompt, sampling, seed, unrouted)
};

struct Alternative {
  std::int32_t token = 0;
  float logprob = 0;

  TROUPE_WIRE(token, logprob)
};

struct Generated {
  std::int64_t call = 0;
  Trajectory completion;
  /// Each token has as many as were asked for, the likeliest first.
  std::vector<Alternative> alternatives;
  /// These tokens of the prompt were in the KV cache.
  std::int64_t cached_tokens = 0;
  /// With routing replay, these are the routes that the call has asked for.
  std::vector<std::uint16_t> prompt_routes;

  TROUPE_WIRE(call, completion, alternatives, cached_tokens, prompt_routes)
};

/// Nobody waits for this call any more. With a `call` of -1 the episode has ended, and its pages are free.
struct Forget {
  std::int64_t task = 0, episode = 0, call = -1;

  TROUPE_WIRE(task, episode, call)
};

struct Cancel {
  std::int64_t task = 0;

  TROUPE_WIRE(task)
};

}  // namespace troupe
