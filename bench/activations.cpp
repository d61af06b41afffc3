// Times one forward and backward pass of 4,096 tokens, and takes its memory. memory.py runs it beside transformers.
// Usage: bench_activations MODEL_FOLDER [attention|mlp|norms|layer]...

#include <algorithm>
#include <limits>

#include <troupe/engine/train/trainer.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/io/memory.hpp>
#include <troupe/kernels/cpu/allocator.hpp>
#include <troupe/models/model_folder.hpp>

using namespace troupe;

namespace {

/// Sequences that share nothing, as the peer's: 256 tokens of prompt, and 256 that are trained on.
MicroBatch make_batch(std::int64_t vocabulary) {
  constexpr std::size_t sequences = 8, length = 256;
  std::int64_t drawn = 0;
  const auto tokens = [&](std::size_t count) {
    std::vector<std::int32_t> ids(count);
    for (auto& id : ids) id = static_cast<std::int32_t>(random_bits({drawn++}) % vocabulary);
    return ids;
  };
  std::vector<Group> groups(sequences);
  for (Group& group : groups) {
    // The last token is only a target.
    group = {{.prompt = tokens(length + 1)},
             {{tokens(length), std::vector<float>(length), std::vector<std::int64_t>(length),
               std::vector<std::uint8_t>(length, 1)}}};
  }
  return pack(groups, 2 * sequences * length).front();
}

}  // namespace

int main(int argc, char** argv) try {
  ensure(argc >= 2, "a model is given");
  use_caching_allocator();
  RunConfig::Trainer settings = RunConfig().trainer;
  settings.activation_checkpointing.assign(argv + 2, argv + argc);
  const Model model = open_model(argv[1]);
  Weights weights(model.spec);
  weights.load(model.weights);
  const auto gradients = bucketed_gradients(model.spec, settings, nullptr);
  const MicroBatch batch = make_batch(model.spec.vocabulary);
  const VocabularyHead head{.loss = [](std::int64_t, const TokenScores& rows) { return rows.logprob.sum(); }};
  const PassOptions options{.gradients = &gradients->whole(), .recompute = recompute_of(settings)};

  release_cached_memory();
  const double before = resident_memory_mib();
  double best = std::numeric_limits<double>::infinity();
  for (int round = 0; round < 2; ++round) {
    const double started = steady_seconds();
    score_tokens(weights, batch.forest, batch.targets, head, options);
    best = std::min(best, steady_seconds() - started);
  }
  fmt::print("{{\"tokens\": {}, \"seconds\": {}, \"extra_mib\": {}}}\n", batch.forest.rows(), best,
             peak_memory_mib() - before);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
