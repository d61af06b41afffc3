#pragma once

#include <array>

#include "support/models.hpp"
#include "support/ranks.hpp"
#include "support/specs.hpp"
#include <troupe/engine/checkpoint/start.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/plan/setup.hpp>
#include <troupe/engine/schedule/batch_balancer.hpp>
#include <troupe/engine/train/trainer.hpp>
#include <troupe/kernels/cpu/cores.hpp>
#include <troupe/kernels/gpu/device.hpp>
#include <troupe/kernels/gpu/group.hpp>

namespace troupe::test {

inline StepReport finish(Trainer& trainer, const LayerHook& between_layers = {}) {
  while (trainer.has_work()) trainer.run_micro_batch(between_layers);
  trainer.reduce();
  return trainer.finish_step();
}

/// All trainers of a config, with real collectives between them.
class Team {
 public:
  /// `spec` includes any adapters.
  Team(const ModelSpec& spec, RunConfig settings, const StartTensors& start)
      : config(std::move(settings)), spec_(spec) {
    const std::int64_t parts = config.trainer.tensor_parallel, replicas = config.trainer.ranks / parts;
    std::vector<RankGroups> groups(config.trainer.ranks);
    for (std::int64_t part = 0; part < parts && replicas > 1; ++part) {
      auto formed = form(replicas, part, parts);
      for (std::int64_t i = 0; i < replicas; ++i) groups[i * parts + part].replicas = std::move(formed[i]);
    }
    for (std::int64_t replica = 0; replica < replicas && parts > 1; ++replica) {
      auto formed = form(parts, replica * parts, 1);
      for (std::int64_t i = 0; i < parts; ++i) groups[replica * parts + i].tp_group = std::move(formed[i]);
    }
    for (RankGroups& own : groups) {
      own.rank = std::ssize(ranks);
      const at::Device device = device_of(ranks.size());
      ranks.push_back(
          std::make_unique<Trainer>(spec, config, Trainer::Start{.last_step = 100}, std::move(own), device));
    }
    load(start);
  }

  void load(const StartTensors& start) {
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      const TensorSources tensors = start.for_trainer(config, spec_, static_cast<std::int64_t>(rank));
      for (Weights* target : ranks[rank]->targets()) target->load(tensors);
    }
  }

  /// Returns the trained weights, put together from what each rank would publish.
  std::unique_ptr<Weights> published() {
    auto whole = std::make_unique<Weights>(spec_, WeightOptions{.subset = Subset::trained});
    for (const at::Tensor& tensor : whole->tensors()) {
      if (tensor.defined()) tensor.fill_(NAN);
    }
    for (std::int64_t rank = 0; rank < config.trainer.ranks; ++rank) {
      whole->load(ranks[rank]->weights().sources("F32", Mesh(config.trainer, rank).replica));
    }
    return whole;
  }

  /// Takes one step, whose groups arrive in these batches.
  StepReport step(const std::vector<std::vector<Group>>& arrivals) {
    BatchBalancer balancer(config);
    std::vector<std::vector<Batch>> deals;
    for (const auto& groups : arrivals) {
      auto shares = balancer.divide({ranks[0]->version() + 1, groups, /*last=*/&groups == &arrivals.back()});
      if (!shares.empty()) deals.push_back(std::move(shares));
    }
    return take(deals);
  }

  /// Takes one step. Each element of `deals` has a batch per replica.
  StepReport take(const std::vector<std::vector<Batch>>& deals) {
    StepReport report;
    on_each_rank(ranks.size(), [&](std::size_t rank) {
      use_threads(1);
      gpu::bind_thread(device_of(rank));
      Trainer& trainer = *ranks[rank];
      const bool offloaded = trainer.is_offloaded();
      if (offloaded) trainer.onload();
      for (const auto& shares : deals) {
        // Some ranks are quick enough to finish each batch before the next, and others are not.
        while (rank % 3 == 0 && trainer.has_work()) trainer.run_micro_batch();
        trainer.add(shares[rank / config.trainer.tensor_parallel]);
      }
      const StepReport own = finish(trainer);
      if (offloaded) trainer.offload();
      if (rank == 0) report = own;
    });
    return report;
  }

  const RunConfig config;
  std::vector<std::unique_ptr<Trainer>> ranks;

 private:
  at::Device device_of(std::size_t rank) const { return uses_gpu(config) ? gpu::device_at(rank) : at::kCPU; }

  /// Forms a group of every `stride`-th rank from `first` on.
  std::vector<std::unique_ptr<Collectives>> form(std::size_t size, std::size_t first, std::size_t stride) const {
    return form_group(size, {}, [&](const GroupOptions& own) {
      return uses_gpu(config) ? gpu::join_group(own, device_of(first + own.rank * stride)) : join_ucc_group(own);
    });
  }

  const ModelSpec& spec_;
};

/// Takes each step on a team, and from the same weights on one plain rank.
struct TeamFixture {
  TeamFixture() {
    config.trainer.optimizer = "sgd";
    config.trainer.learning_rate = 0.3;
    config.trainer.max_grad_norm = 0;
    config.trainer.micro_batch_tokens = 40;
    config.cluster.offload_dir = folder.path();
  }

  void form() {
    config = completed(config);
    start.trained = random_weights(spec, 0);
    if (keeps_original(config)) start.original = start.trained;
    spec = as_trained(spec, config);
    if (spec.has_adapters()) start.trained = random_weights(spec, 0);
    team = std::make_unique<Team>(spec, config, start);
    plain = config;
    plain.model.device = "cpu";
    plain.trainer.ranks = plain.trainer.tensor_parallel = 1;
    plain.trainer.activation_checkpointing = plain.trainer.offload = {};
  }

  /// Returns a group with log-probs near those of the present weights, so that some ratios are clipped and none lies on
  /// the edge.
  Group record(std::initializer_list<std::size_t> lengths) {
    const auto tokens = [&](std::size_t count) {
      auto drawn = random_tokens(random, count);
      for (auto& token : drawn) token = static_cast<std::int32_t>((token + random() % 2) % spec.vocabulary);
      return drawn;
    };
    Group group{{.prompt = tokens(1 + random() % 9)}};
    for (const std::size_t length : lengths)
      group.samples.push_back(sample_of(tokens(length), group.samples.size() % 2 ? -0.5 : 1));
    Weights now(spec);
    now.load(start.original);
    now.load(team->published()->sources());
    const MicroBatch batch = pack({group}, 1000).front();
    const auto logprobs = score_tokens(now, batch.forest, batch.targets).logprob;
    const auto* next = logprobs.const_data_ptr<float>();
    for (Trajectory& sample : group.samples) {
      for (float& logprob : sample.logprobs) logprob = *next++ + std::array{0.F, 0.F, 0.1F, -0.5F, 0.5F}[random() % 5];
    }
    return group;
  }

  /// Checks one step, in which `step` has the team train on `groups`.
  void check_step(const std::vector<Group>& groups, const std::function<StepReport()>& step) {
    const auto before = team->published();
    if (!alone || plain.trainer.optimizer == "sgd")
      alone = std::make_unique<Team>(spec, plain, StartTensors{start.original, before->sources()});
    const auto alone_before = flat(*alone->published());
    const StepReport expected = alone->step({groups});
    report = step();
    const auto wanted = flat(*alone->published()).sub(alone_before), got = flat(*team->published()).sub(flat(*before));
    REQUIRE(wanted.norm().item<double>() > 1e-3);
    REQUIRE(got.sub(wanted).norm().div(wanted.norm()).item<double>() < tolerance);
    REQUIRE(report.trained_tokens == expected.trained_tokens);
    REQUIRE(std::abs(report.loss - expected.loss) < tolerance / 10 * std::max(1.0, std::abs(expected.loss)));
    REQUIRE(std::abs(report.entropy - expected.entropy) < tolerance);
    REQUIRE(std::abs(report.grad_norm / expected.grad_norm - 1) < tolerance);
    // Ranks that hold the same share have the same bits.
    const auto shares = static_cast<std::size_t>(Mesh(config.trainer, 0).shares());
    for (std::size_t rank = shares; rank < team->ranks.size(); ++rank) {
      REQUIRE(flat(team->ranks[rank]->weights()).equal(flat(team->ranks[rank % shares]->weights())));
    }
  }

  /// Checks several steps. Each step's groups arrive in two batches, and need several micro-batches.
  void check_steps(int steps) {
    std::int64_t micro_batches = 0;
    for (std::int64_t step = 1; step <= steps; ++step) {
      CAPTURE(step);
      std::vector<Group> groups(2 + random() % 4);
      for (Group& group : groups) group = record({1 + random() % 20, 1 + random() % 20, 1 + random() % 20});
      const auto cut = groups.begin() + static_cast<std::ptrdiff_t>(random() % groups.size());
      check_step(groups, [&] { return team->step({{groups.begin(), cut}, {cut, groups.end()}}); });
      micro_batches += report.micro_batches;
    }
    CHECK(micro_batches > steps * Mesh(config.trainer, 0).replica.count);
  }

  TempDir folder;
  ModelSpec spec = small_spec("llama", /*tied=*/true);
  RunConfig config = tiny_run(), plain;
  StartTensors start;
  double tolerance = 1e-4;
  std::mt19937 random{1};
  std::unique_ptr<Team> team, alone;
  StepReport report;
};

}  // namespace troupe::test
