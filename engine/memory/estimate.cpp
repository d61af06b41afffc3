#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <ranges>

#include <troupe/engine/cluster/placement.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/memory/estimate.hpp>
#include <troupe/engine/rollout/kv_budget.hpp>
#include <troupe/engine/rollout/sampler_weights.hpp>
#include <troupe/engine/rollout/scheduler.hpp>
#include <troupe/engine/train/trainer.hpp>
#include <troupe/io/arithmetic.hpp>
#include <troupe/kernels/head/head.hpp>

namespace troupe {
namespace {

using Kind = MemoryUse::Kind;

// These sizes are measured: a process that has loaded LibTorch, UCX and a tokenizer; what computing and each UCC group
// add to that; and the freed buffers that a trainer keeps for its next pass.
constexpr double program_mib = 160, computing_mib = 20, group_mib = 20, reused_mib = 60;

double mib(auto values, double bytes_each = sizeof(float)) {
  return static_cast<double>(values) * bytes_each / (1 << 20);
}

double bytes_of(const std::string& dtype) { return dtype == "float32" ? 4 : 2; }

/// A GPU pads each prompt and completion to whole chunks of the delta rule.
std::int64_t padded(std::int64_t rows) { return divide_up(rows, DeltaShape::chunk_rows) * DeltaShape::chunk_rows; }

/// Returns what one layer holds on a GPU for a step's prompts. Without a graph, that is about half of what a trainer's
/// holds.
double prefill_mib(const Workload& workload) {
  std::int64_t floats = 0;
  for (const Layer& layer : workload.spec.layers)
    floats = std::max(floats, layer.blocks.front().footprint(workload.spec.width, {}).gpu_floats);
  const std::int64_t prompt = std::clamp<std::int64_t>(workload.prompts.mean, 16, gpu_prefill_tokens);
  const std::int64_t dispatched = gpu_prefill_tokens * workload.spec.routing.top_k * workload.spec.width;
  return mib(std::max(gpu_prefill_tokens / prompt * padded(prompt) * floats / 2, 2 * dispatched));
}

/// The sizes of the largest micro-batch.
struct PassSize {
  std::int64_t tokens = 0, outputs = 0, padded_tokens = 0;
};

/// Returns the sizes of a pass that has at most so many groups to take from.
PassSize pass_size(const RunConfig& config, const Workload& workload, Cut replica, std::int64_t groups) {
  const PromptSizes& prompts = workload.prompts;
  const bool is_given = is_supervised_learning(config);
  const std::int64_t completion =
      std::max<std::int64_t>(1, is_given ? prompts.mean_trained : config.rollout.max_new_tokens);
  const std::int64_t size = is_given ? 1 : config.algorithm.group_size;
  // What the prompts begin with is in a micro-batch once, which leaves room for more samples.
  const std::int64_t budget = std::max<std::int64_t>(0, config.trainer.micro_batch_tokens - prompts.shared);
  const std::int64_t prompt = std::max<std::int64_t>(0, prompts.mean - prompts.shared - (is_given ? completion : 0));
  // A micro-batch has whole groups, or else as many samples of one as fit.
  const std::int64_t samples = std::min(replica.largest(size * groups),
                                        std::max(budget / (prompt + size * completion) * size,
                                                 std::clamp<std::int64_t>((budget - prompt) / completion, 1, size)));
  const std::int64_t outputs = samples * completion;
  const std::int64_t tokens = std::max(outputs + divide_up(samples, size) * prompt + prompts.shared,
                                       prompts.longest + (is_given ? 0 : completion));
  return {tokens, outputs,
          std::max(tokens, samples * padded(completion - 1) + divide_up(samples, size) * padded(prompt) +
                               padded(prompts.shared))};
}

/// A GPU has a slice of logits, and at most its gradient beside it.
double logits_mib(const RunConfig& config, const ModelSpec& spec, std::int64_t outputs) {
  if (spec.has_value_head) return 0;
  const std::int64_t vocabulary = spec.tp_rank.largest(spec.vocabulary);
  return uses_gpu(config) ? mib(std::min(outputs * vocabulary, gpu::HeadOptions().slice_values), 6)
                          : mib(logit_block_rows(outputs, vocabulary) * vocabulary);
}

/// The sizes of the policy or the critic on trainer 0, which has the longest cut of everything.
class TrainerSizes {
 public:
  TrainerSizes(const RunConfig& config, const Workload& workload, const ModelSpec& spec)
      : config_(config),
        mesh_(config.trainer, 0),
        spec_(share_of(spec, mesh_.tp_rank, mesh_.ep_rank)),
        bytes_(bytes_of(config.model.dtype)),
        recompute_(recompute_of(config.trainer, !uses_gpu(config))),
        pass_(pass_size(config, workload, mesh_.batch, config.trainer.prompts_per_step)) {
    for (std::int64_t* rows : {&pass_.tokens, &pass_.outputs, &pass_.padded_tokens})
      *rows = mesh_.cp_rank.largest(*rows);
  }

  /// Counts the values of a subset, in these rows.
  std::int64_t values(Subset subset, Cut rows = {}) const {
    std::int64_t count = 0;
    for (const ParameterSpec& parameter : spec_.parameters) {
      if (parameter.is_in(subset))
        count += mesh_.share().with_rows(rows).rows_of(parameter).length(parameter.rows()) * parameter.columns();
    }
    return count;
  }

  double trained_share() const { return mib(values(Subset::trained, mesh_.share().trained_rows)); }

  double frozen_share() const {
    return mib(values(copies_reference(config_) && !spec_.has_value_head ? Subset::all : Subset::frozen,
                      mesh_.share().frozen_rows),
               bytes_);
  }
  double stored() const { return frozen_share() + trained_share(); }

  double weights() const {
    if (mesh_.shards_all()) return stored();
    // In float32 the share lies inside the whole.
    return (bytes_ == 4 ? frozen_share() : stored()) + mib(values(Subset::trained), bytes_);
  }

  double gradients() const {
    const bool copies = mesh_.replica.count > 1 && !mesh_.shards_state() && !config_.trainer.gradient_as_bucket_view;
    return (copies ? 2 : 1) * trained_share();
  }

  /// cuDNN sums the gradients of queries, keys and values in float32, for each query head and a power of two of rows.
  double cudnn_sums(const Block& block) const {
    const auto* attention = std::get_if<Attention>(&block.module);
    const auto rows = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(pass_.tokens)));
    return attention == nullptr ? 0 : mib(3 * rows * attention->shape.heads * attention->shape.head_dim);
  }

  /// Returns what the forward pass keeps, plus the larger of what the output layer and one layer's backward pass add to
  /// that.
  double activations() const {
    const double head = logits_mib(config_, spec_, pass_.outputs) + mib(3 * pass_.outputs * spec_.width, bytes_);
    const auto of_rows = [&](std::int64_t values, double bytes) { return mib(pass_.tokens * values, bytes); };
    double kept = 0, backward = 0;
    for (const Layer& layer : spec_.layers) {
      double whole_layer = 0;
      for (const Block& block : layer.blocks) {
        const Footprint all = block.footprint(spec_.width, {});
        const std::int64_t saved = recompute_.layer ? 0 : block.footprint(spec_.width, recompute_).saved;
        const double again = of_rows(all.saved - saved, bytes_);
        // In bfloat16 the CPU's kernels widen their input, their output and both gradients.
        const double working = uses_gpu(config_) ? of_rows(all.working, bytes_) +
                                                       mib(pass_.padded_tokens * all.gpu_floats) + cudnn_sums(block)
                                                 : of_rows(all.working, bytes_ == 4 ? 4 : 10);
        kept += of_rows(saved, bytes_);
        whole_layer += again;
        backward = std::max(backward, (recompute_.layer ? whole_layer : again) + working);
      }
      if (recompute_.layer) kept += of_rows(spec_.width, bytes_);
    }
    return kept + std::max(head, backward);
  }

  /// Returns the memory of the output layer and the last layer, while the replicas exchange their parameters and
  /// gradients.
  double gathered() const {
    const auto stages = spec_.stages();
    std::int64_t all = 0, trained = 0;
    for (const auto& stage : std::span(stages).last(2)) {
      for (const int i : stage) {
        const ParameterSpec& parameter = spec_.parameters[i];
        const bool is_alone = parameter.experts > 0 && mesh_.ep_rank.count > 1 && mesh_.expert_replica.count == 1;
        const std::int64_t count = parameter.rows() * parameter.columns();
        if (!is_alone || bytes_ != 4) all += count;
        if (!is_alone && !parameter.frozen) trained += count;
      }
    }
    const bool copies = mesh_.shards_all() && (mesh_.replica.count > 1 || (bytes_ != 4 && !spec_.has_adapters()));
    return (copies ? mib(all, bytes_) : 0) + (mesh_.shards_state() ? mib(trained) : 0);
  }

  double version() const { return mib(values(Subset::trained, mesh_.replica), bytes_of(config_.rollout.dtype)); }
  double groups() const {
    const std::array all{mesh_.replica, mesh_.tp_rank, mesh_.cp_rank, mesh_.ep_rank,
                         mesh_.ep_rank.count > 1 ? mesh_.expert_replica : Cut()};
    return static_cast<double>(std::ranges::count_if(all, [](Cut place) { return place.count > 1; }));
  }

 private:
  const RunConfig& config_;
  Mesh mesh_;
  ModelSpec spec_;
  double bytes_;
  Recompute recompute_;
  PassSize pass_;
};

RoleMemory head_memory(const RunConfig& config, const Workload& workload) {
  // There are two buckets each for the samplers and for up to two trainers, of which the first is often done before the
  // last begins. The ranks of a split sampler read different buckets, and take two more.
  const double buckets =
      std::min(2 * mib(workload.spec.parameter_count()),
               ((Mesh(config.trainer, 0).shares() > 1 ? 5 : 3) + (config.rollout.tensor_parallel > 1 ? 2 : 0)) *
                   config.sync.bucket_mib);
  // The coordinator has a group's routes until its step ends, and a second time on their way to a trainer.
  const std::int64_t tokens = config.rollout.max_new_tokens + workload.prompts.mean / config.algorithm.group_size;
  const bool has_routes = config.algorithm.routing_replay && !is_supervised_learning(config);
  const double routes = has_routes
                            ? mib(samples_in_flight(config) * workload.spec.routing.width(), 2 * sizeof(no_expert)) *
                                  static_cast<double>(tokens)
                            : 0;
  return {{{"buckets", buckets, Kind::host},
           {"routes", routes, Kind::host},
           {"carried tensors", workload.carried_mib, Kind::host},
           {"program", program_mib, Kind::program}}};
}

RoleMemory stage_memory(const RunConfig& config, const Workload& workload, const ModelSpec& spec) {
  const PassSize pass = pass_size(config, workload, {}, 1);
  const double bytes = bytes_of(config.model.dtype);
  // Without a graph, one block's tensors are there at a time.
  double block_mib = 0;
  for (const Layer& layer : spec.layers) {
    for (const Block& block : layer.blocks) {
      const Footprint all = block.footprint(spec.width, {});
      block_mib = std::max(block_mib, mib(pass.tokens * (all.saved + all.working)) +
                                          (uses_gpu(config) ? mib(pass.padded_tokens * all.gpu_floats) : 0));
    }
  }
  return {{{"weights", mib(spec.parameter_count(), bytes)},
           {"activations", block_mib + logits_mib(config, spec, pass.outputs)},
           {"libraries", computing_mib, Kind::host},
           {"program", program_mib, Kind::program}}};
}

std::map<std::string, RoleMemory> roles_of(const RunConfig& config, const Workload& workload) {
  std::map<std::string, RoleMemory> roles;
  for (const RoleSpec& role : RoleTable(config)) {
    if (role.kind != RoleKind::reward) roles[role.name] = role_memory(config, workload, role);
  }
  return roles;
}

/// Returns what these workers take together. A worker has its `turn` memory only while it computes, and with
/// cluster.colocate the trainers never do so beside the samplers.
double together(const std::map<std::string, RoleMemory>& roles, const std::vector<RoleSpec>& workers, bool colocate,
                std::initializer_list<Kind> others) {
  double training = 0, sampling = 0, sum = 0;
  for (const RoleSpec& worker : workers) {
    const RoleMemory& memory = roles.at(worker.name);
    (worker.kind == RoleKind::trainer ? training : sampling) += memory.of(Kind::turn);
    for (const Kind kind : others) sum += memory.of(kind);
  }
  return sum + (colocate ? std::max(training, sampling) : training + sampling);
}

}  // namespace

RoleMemory trainer_memory(const RunConfig& config, const Workload& workload) {
  const TrainerSizes sizes(config, workload, workload.spec);
  const auto& offload = config.trainer.offload;
  const Kind parameters = lists(offload, "parameters") ? Kind::turn : Kind::device;
  const auto moments_each = static_cast<double>(moment_prefixes(config.trainer).size());
  const auto comes_in_mid_run = [&](std::int64_t every) {
    return every > 0 && (workload.first_step / every + 1) * every < workload.last_step;
  };
  const bool validates = workload.prompts.held_out_count > 0 && comes_in_mid_run(config.validation.every_steps);
  const bool keeps_previous = config.rollout.dtype != "float32" &&
                              config.sync.delta.value_or(!uses_gpu(config) && !config.cluster.hosts.empty());
  // It keeps the versions in use, the one that it publishes, one for held-out prompts, and the base of delta sync.
  const std::int64_t versions =
      (keeps_previous ? 1 : 0) +
      (config.run.deterministic ? staleness_in_use(config) / config.sync.every_steps + 2 : 1) + (validates ? 1 : 0);
  const bool copies_checkpoint = offload.empty() && (comes_in_mid_run(config.checkpoint.every_steps) ||
                                                     (validates && config.validation.keep_best));
  const double version = is_supervised_learning(config) ? 0 : sizes.version();
  const double streamed = std::min(version, 2 * bucket_mib(config));
  const double buckets = streams_version(config, config.run.deterministic || validates) ? streamed
                         : streams_version(config, config.run.deterministic) ? streamed + version
                                                                             : static_cast<double>(versions) * version;
  // The critic's passes come before the policy's, so only the larger of the two counts.
  const auto critic = workload.critic ? std::optional(TrainerSizes(config, workload, *workload.critic)) : std::nullopt;
  const auto of_critic = [&](double (TrainerSizes::*figure)() const) { return critic ? ((*critic).*figure)() : 0; };
  const double activations = std::max(sizes.activations(), of_critic(&TrainerSizes::activations));
  const double trained = sizes.trained_share() + of_critic(&TrainerSizes::trained_share);
  const double moments = trained * moments_each, stored = sizes.stored() + of_critic(&TrainerSizes::stored);
  const double remembered = config.critic.epochs > 1 ? of_critic(&TrainerSizes::trained_share) * (1 + moments_each) : 0;
  return {{{"weights", sizes.weights(), parameters},
           {"gradients", sizes.gradients(), parameters},
           {"critic", of_critic(&TrainerSizes::weights) + of_critic(&TrainerSizes::gradients), parameters},
           {"optimizer", lists(offload, "optimizer") ? 0 : moments},
           {"activations", activations, Kind::turn},
           {"gathered layers", std::max(sizes.gathered(), of_critic(&TrainerSizes::gathered)), Kind::turn},
           {"buckets", buckets, uses_gpu(config) && parameters == Kind::device ? Kind::device : Kind::host},
           {"checkpoint", copies_checkpoint ? trained + moments : 0, Kind::host},
           {"libraries", computing_mib + group_mib * sizes.groups(), Kind::host},
           {"freed buffers", std::min(reused_mib, activations / 2), Kind::turn},
           {"program", program_mib, Kind::program}},
          (parameters == Kind::turn ? stored : 0) + (lists(offload, "optimizer") ? moments : 0) + remembered};
}

RoleMemory rollout_memory(const RunConfig& config, const Workload& workload) {
  const RunConfig::Rollout& rollout = config.rollout;
  const ModelSpec &spec = workload.spec, share = share_of(spec, {0, rollout.tensor_parallel});
  const std::int64_t ahead = staleness_in_use(config) + 1;
  const std::int64_t steps = std::min(ahead, workload.last_step - workload.first_step),
                     size = config.algorithm.group_size;
  const Cut worker{0, rollout.workers};
  const std::int64_t held_out =
      std::min(rollout.max_sequences, worker.largest(workload.prompts.held_out_count) * config.validation.samples);
  const std::int64_t sequences =
      std::min(rollout.max_sequences, held_out + worker.largest(steps * config.trainer.prompts_per_step) * size);
  const std::int64_t prompts = divide_up(held_out, config.validation.samples) + divide_up(sequences - held_out, size);
  // A GPU's cache takes up all its memory from the start.
  const CacheSize used =
      uses_gpu(config)
          ? cache_size(spec, limited_to_work(config, workload), workload.prompts.longest_of_all(),
                       workload.has_episodes)
          : CacheSize{sequences * pages_for(rollout.max_new_tokens) + prompts * pages_for(workload.prompts.mean),
                      sequences + prompts};
  const double cache = std::min(rollout.kv_cache_mib, cache_mib(spec, config, used));

  const bool offloads = lists(rollout.offload, "parameters");
  const auto mib_of = [&](Subset subset, const WeightOptions& options) {
    double sum = 0;
    for (const ParameterSpec& parameter : share.parameters) {
      if (parameter.is_in(subset)) sum += mib(stored_bytes(spec, parameter, options), 1);
    }
    return sum;
  };
  const c10::Device device = uses_gpu(config) ? c10::kCUDA : c10::kCPU;
  const WeightOptions options = decoding_options(config, device);
  const double whole = mib_of(Subset::all, options),
               shadow = updates_in_place(config) ? 0 : mib_of(Subset::trained, options);
  const bool copies = offloads || rollout.quantization != "none";
  const double version = mib(share.parameter_count(Subset::trained), bytes_of(rollout.dtype));
  return {{{"weights", (offloads ? 0 : whole) + (copies ? mib_of(Subset::all, resident_options(config, device)) : 0),
            offloads ? Kind::turn : Kind::device},
           {"shadow", offloads ? 0 : shadow},
           {"KV cache", cache, lists(rollout.offload, "kv_cache") ? Kind::turn : Kind::device},
           {"prefill", uses_gpu(config) ? prefill_mib(workload) : 0, Kind::turn},
           // A GPU's graphs keep theirs apart from those of the other steps.
           {"logits", mib(sequences * spec.vocabulary) * (uses_gpu(config) ? 2 : 1), Kind::turn},
           {"relayed buckets",
            rollout.workers > 2 && rollout.tensor_parallel == 1 ? std::min(version, 2 * config.sync.bucket_mib) : 0,
            Kind::host},
           {"mapped buckets", offloads || uses_gpu(config) ? std::min(version, config.sync.bucket_mib) : version,
            Kind::mapped},
           {"libraries", computing_mib + (rollout.tensor_parallel > 1 ? group_mib : 0), Kind::host},
           {"program", program_mib, Kind::program}},
          offloads ? whole + shadow : 0};
}

RoleMemory role_memory(const RunConfig& config, const Workload& workload, const RoleSpec& role) {
  if (role.kind == RoleKind::trainer) return trainer_memory(config, workload);
  if (samples(role.kind)) return rollout_memory(config, workload);
  if (role.model.empty()) return {{{"program", program_mib, Kind::program}}};
  return stage_memory(config, workload, workload.stage_models.at(role.name));
}

Workload workload_of(const Setup& setup) {
  std::size_t carried = 0;
  for (const TensorSource& tensor : setup.model.carried) carried += tensor.bytes;
  Workload workload{setup.model.spec, setup.prompts,          setup.start.position.step,
                    setup.end.step,   setup.max_episodes > 0, mib(carried, 1)};
  if (setup.critic) workload.critic = setup.critic->spec;
  for (const auto& [role, model] : setup.stage_models) workload.stage_models.emplace(role, model.spec);
  return workload;
}

RunConfig limited_to_work(RunConfig config, const Workload& workload) {
  const std::int64_t held_out = workload.prompts.held_out_count * config.validation.samples;
  config.rollout.max_sequences = std::min(config.rollout.max_sequences, samples_in_flight(config) + held_out);
  return config;
}

std::vector<std::vector<RoleSpec>> roles_by_device(const RunConfig& config, std::size_t gpus) {
  const RoleTable roles(config);
  std::map<std::pair<std::string, std::size_t>, std::vector<RoleSpec>> by_place;
  for (const Place& place : places_of(config)) {
    if (has_device(roles.at(place.role)))
      by_place[{place.host, gpus > 0 ? place.slot % gpus : place.slot}].push_back(roles.at(place.role));
  }
  const auto devices = std::views::values(by_place);
  return {devices.begin(), devices.end()};
}

double RoleMemory::of(std::string_view what) const {
  const auto use = std::ranges::find(uses, what, &MemoryUse::what);
  ensure(use != uses.end(), "a role has that use of memory");
  return use->mib;
}

double RoleMemory::of(Kind kind) const {
  double sum = 0;
  for (const MemoryUse& use : uses) sum += use.kind == kind ? use.mib : 0;
  return sum;
}

double RoleMemory::total() const {
  double sum = 0;
  for (const MemoryUse& use : uses) sum += use.mib;
  return sum;
}

MemoryEstimate::MemoryEstimate(const RunConfig& config, const Workload& workload, std::size_t gpus)
    : roles(roles_of(config, workload)), head(head_memory(config, workload)) {
  const RoleTable table(config);
  const bool colocate = config.cluster.colocate;
  const Placement placement = place_on_hosts(config);
  std::vector<RoleSpec> all;
  std::map<std::string, std::vector<RoleSpec>> hosts;
  for (const auto* places : {&placement.places, &placement.threads}) {
    for (const Place& place : *places)
      hosts[is_this_host(place.host) ? "" : place.host].push_back(all.emplace_back(table.at(place.role)));
  }
  // The loader's buckets are gone before the first step.
  const double first_process = head.total() - head.of("buckets");
  RunConfig alone = config;
  alone.cluster.is_one_process = true;
  one_process = first_process + together(roles_of(alone, workload), all, colocate, {Kind::device, Kind::host});
  for (const auto& [host, workers] : hosts) {
    double beside_devices = host.empty() ? first_process : 0;
    fullest_host = std::max(
        fullest_host, beside_devices + together(roles, workers, colocate, {Kind::device, Kind::host, Kind::program}));
    for (const RoleSpec& worker : workers) {
      const RoleMemory& memory = roles.at(worker.name);
      beside_devices += memory.of(Kind::host) + memory.of(Kind::program) + memory.offloaded_mib;
    }
    fullest_accelerator_host = std::max(fullest_accelerator_host, beside_devices);
  }
  for (const std::vector<RoleSpec>& workers : roles_by_device(config, gpus)) {
    fullest_device = std::max(fullest_device, together(roles, workers, colocate, {Kind::device}));
  }
}

}  // namespace troupe
