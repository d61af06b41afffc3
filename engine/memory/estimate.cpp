#include <algorithm>
#include <cmath>
#include <map>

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

// Measured: a process that has loaded LibTorch, UCX and a tokenizer; what computing and each UCC group add to that; and
// the freed buffers that a trainer keeps for its next pass.
constexpr double program_mib = 160, computing_mib = 20, group_mib = 20, reused_mib = 110;

double mib(auto values, double bytes_each = sizeof(float)) {
  return static_cast<double>(values) * bytes_each / (1 << 20);
}

double bytes_of(const std::string& dtype) { return dtype == "float32" ? 4 : 2; }

/// A GPU pads each prompt and completion to whole chunks of the delta rule.
std::int64_t padded(std::int64_t rows) { return divide_up(rows, DeltaShape::chunk_rows) * DeltaShape::chunk_rows; }

/// What one layer holds on a GPU for a step's prompts. Without a graph, that is about half of what a trainer's holds.
double prefill_mib(const Workload& workload) {
  std::int64_t floats = 0;
  for (const Layer& layer : workload.spec.layers)
    floats = std::max(floats, layer.blocks.front().footprint(workload.spec.width, {}).gpu_floats);
  const std::int64_t prompt = std::clamp<std::int64_t>(workload.prompts.mean, 16, gpu_prefill_tokens);
  return mib(gpu_prefill_tokens / prompt * padded(prompt) * floats / 2);
}

/// Trainer 0 has the longest cut of everything.
class TrainerSizes {
 public:
  TrainerSizes(const RunConfig& config, const Workload& workload)
      : config_(config),
        mesh_(config.trainer, 0),
        spec_(share_of(workload.spec, mesh_.tp_rank)),
        bytes_(bytes_of(config.model.dtype)),
        recompute_(recompute_of(config.trainer)) {
    const std::int64_t completion = config.rollout.max_new_tokens, prompt = workload.prompts.mean;
    const std::int64_t budget = config.trainer.micro_batch_tokens, size = config.algorithm.group_size;
    // Whole groups, or else as many samples of one as fit.
    const std::int64_t samples = std::min(mesh_.replica.largest(size * config.trainer.prompts_per_step),
                                          std::max(budget / (prompt + size * completion) * size,
                                                   std::clamp<std::int64_t>((budget - prompt) / completion, 1, size)));
    outputs_ = samples * completion;
    tokens_ = std::max(outputs_ + divide_up(samples, size) * prompt, workload.prompts.longest + completion);
    padded_tokens_ = std::max(tokens_, samples * padded(completion - 1) + divide_up(samples, size) * padded(prompt));
  }

  /// The values of a subset, in these rows.
  std::int64_t values(Subset subset, Cut rows = {}) const {
    std::int64_t count = 0;
    for (const ParameterSpec& parameter : spec_.parameters) {
      if (parameter.is_in(subset)) count += rows.length(parameter.rows()) * parameter.columns();
    }
    return count;
  }

  double trained_share() const { return mib(values(Subset::trained, mesh_.share().trained_rows)); }

  double frozen_share() const {
    return mib(values(copies_reference(config_) ? Subset::all : Subset::frozen, mesh_.share().frozen_rows), bytes_);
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

  /// What the forward pass keeps, and the more of what the output layer and one layer's backward pass add to that.
  double activations() const {
    const std::int64_t vocabulary = spec_.tp_rank.largest(spec_.vocabulary);
    // A GPU has a slice of logits, and at most its gradient beside it.
    const double logits = uses_gpu(config_) ? mib(std::min(outputs_ * vocabulary, gpu::HeadOptions().slice_values), 6)
                                            : mib(logit_block_rows(outputs_, vocabulary) * vocabulary);
    const double head = logits + mib(3 * outputs_ * spec_.width, bytes_);
    const auto of_rows = [&](std::int64_t values, double bytes) { return mib(tokens_ * values, bytes); };
    double kept = 0, backward = 0;
    for (const Layer& layer : spec_.layers) {
      double whole_layer = 0;
      for (const Block& block : layer.blocks) {
        const Footprint all = block.footprint(spec_.width, {});
        const std::int64_t saved = recompute_.layer ? 0 : block.footprint(spec_.width, recompute_).saved;
        const double again = of_rows(all.saved - saved, bytes_);
        // In bfloat16 the CPU's kernels widen their input, their output and both gradients.
        const double working = uses_gpu(config_) ? of_rows(all.working, bytes_) + mib(padded_tokens_ * all.gpu_floats)
                                                 : of_rows(all.working, bytes_ == 4 ? 4 : 10);
        kept += of_rows(saved, bytes_);
        whole_layer += again;
        backward = std::max(backward, (recompute_.layer ? whole_layer : again) + working);
      }
      if (recompute_.layer) kept += of_rows(spec_.width, bytes_);
    }
    return kept + std::max(head, backward);
  }

  /// The output layer and the last layer, while the replicas exchange their parameters and gradients.
  double gathered() const {
    const auto stages = spec_.stages();
    std::int64_t all = 0, trained = 0;
    for (const auto& stage : std::span(stages).last(2)) {
      for (const int i : stage) {
        const std::int64_t count = spec_.parameters[i].rows() * spec_.parameters[i].columns();
        all += count;
        if (!spec_.parameters[i].frozen) trained += count;
      }
    }
    const bool copies = mesh_.shards_all() && (mesh_.replica.count > 1 || (bytes_ != 4 && !spec_.has_adapters()));
    return (copies ? mib(all, bytes_) : 0) + (mesh_.shards_state() ? mib(trained) : 0);
  }

  double version() const { return mib(values(Subset::trained, mesh_.replica), bytes_of(config_.rollout.dtype)); }
  double groups() const { return (mesh_.replica.count > 1 ? 1 : 0) + (mesh_.tp_rank.count > 1 ? 1 : 0); }

 private:
  const RunConfig& config_;
  Mesh mesh_;
  ModelSpec spec_;
  double bytes_;
  Recompute recompute_;
  /// These are the sizes of the largest micro-batch.
  std::int64_t tokens_ = 0, outputs_ = 0, padded_tokens_ = 0;
};

RoleMemory head_memory(const RunConfig& config, const Workload& workload) {
  // Two each for the samplers and for up to two trainers, of which the first is often done before the last begins.
  const double buckets = std::min(2 * mib(workload.spec.parameter_count()),
                                  (Mesh(config.trainer, 0).shares() > 1 ? 5 : 3) * config.sync.bucket_mib);
  return {{{"buckets", buckets, Kind::host},
           {"carried tensors", workload.carried_mib, Kind::host},
           {"program", program_mib, Kind::program}}};
}

/// What some trainers and samplers take together. A role alone has its `turn` memory only while it computes.
double together(const MemoryEstimate& estimate, double trainers, double samplers, bool colocate,
                std::initializer_list<Kind> others) {
  const auto both = [&](Kind kind) {
    return std::pair(trainers * estimate.trainer.of(kind), samplers * estimate.rollout.of(kind));
  };
  const auto [training, sampling] = both(Kind::turn);
  double sum = colocate ? std::max(training, sampling) : training + sampling;
  for (const Kind kind : others) sum += both(kind).first + both(kind).second;
  return sum;
}

}  // namespace

RoleMemory trainer_memory(const RunConfig& config, const Workload& workload) {
  const TrainerSizes sizes(config, workload);
  const auto& offload = config.trainer.offload;
  const Kind parameters = lists(offload, "parameters") ? Kind::turn : Kind::device;
  const double moments = sizes.trained_share() * static_cast<double>(moment_prefixes(config.trainer).size());
  const auto comes_in_mid_run = [&](std::int64_t every) {
    return every > 0 && (workload.first_step / every + 1) * every < workload.last_step;
  };
  const bool validates = workload.prompts.held_out_count > 0 && comes_in_mid_run(config.validation.every_steps);
  // Those in use, the one that is being published, and one that held-out prompts still need.
  const std::int64_t versions =
      (config.run.deterministic ? staleness_in_use(config) / config.sync.every_steps + 2 : 1) + (validates ? 1 : 0);
  const bool copies_checkpoint = offload.empty() && (comes_in_mid_run(config.checkpoint.every_steps) ||
                                                     (validates && config.validation.keep_best));
  return {{{"weights", sizes.weights(), parameters},
           {"gradients", sizes.gradients(), parameters},
           {"optimizer", lists(offload, "optimizer") ? 0 : moments},
           {"activations", sizes.activations(), Kind::turn},
           {"gathered layers", sizes.gathered(), Kind::turn},
           {"buckets",
            streams_versions(config) ? std::min(sizes.version(), 2 * config.sync.bucket_mib)
                                     : static_cast<double>(versions) * sizes.version(),
            uses_gpu(config) && parameters == Kind::device ? Kind::device : Kind::host},
           {"checkpoint", copies_checkpoint ? sizes.trained_share() + moments : 0, Kind::host},
           {"libraries", computing_mib + group_mib * sizes.groups(), Kind::host},
           {"freed buffers", std::min(reused_mib, sizes.activations() / 2), Kind::turn},
           {"program", program_mib, Kind::program}},
          (parameters == Kind::turn ? sizes.stored() : 0) + (lists(offload, "optimizer") ? moments : 0)};
}

RoleMemory rollout_memory(const RunConfig& config, const Workload& workload) {
  const ModelSpec& spec = workload.spec;
  const RunConfig::Rollout& rollout = config.rollout;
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
          ? cache_size(spec, limited_to_work(config, workload), workload.prompts.longest_of_all(), workload.has_tools)
          : CacheSize{sequences * pages_for(rollout.max_new_tokens) + prompts * pages_for(workload.prompts.mean),
                      sequences + prompts};
  const double cache = std::min(rollout.kv_cache_mib, cache_mib(spec, config, used));

  const bool offloads = lists(rollout.offload, "parameters");
  const auto mib_of = [&](Subset subset, const WeightOptions& options) {
    double sum = 0;
    for (const ParameterSpec& parameter : spec.parameters) {
      if (parameter.is_in(subset)) sum += mib(stored_bytes(spec, parameter, options), 1);
    }
    return sum;
  };
  const c10::Device device = uses_gpu(config) ? c10::kCUDA : c10::kCPU;
  const WeightOptions options = decoding_options(config, device);
  const double whole = mib_of(Subset::all, options), trained = mib_of(Subset::trained, options);
  const bool copies = offloads || rollout.quantization != "none";
  const double version = mib(spec.parameter_count(Subset::trained), bytes_of(rollout.dtype));
  return {{{"weights", (offloads ? 0 : whole) + (copies ? mib_of(Subset::all, resident_options(config, device)) : 0),
            offloads ? Kind::turn : Kind::device},
           {"shadow", offloads ? 0 : trained},
           {"KV cache", cache, lists(rollout.offload, "kv_cache") ? Kind::turn : Kind::device},
           {"prefill", uses_gpu(config) ? prefill_mib(workload) : 0, Kind::turn},
           {"logits", mib(sequences * spec.vocabulary), Kind::turn},
           {"relayed buckets", rollout.workers > 2 ? std::min(version, 2 * config.sync.bucket_mib) : 0, Kind::host},
           {"mapped buckets", offloads || uses_gpu(config) ? std::min(version, config.sync.bucket_mib) : version,
            Kind::mapped},
           {"libraries", computing_mib, Kind::host},
           {"program", program_mib, Kind::program}},
          offloads ? whole + trained : 0};
}

Workload workload_of(const Setup& setup) {
  std::size_t carried = 0;
  for (const TensorSource& tensor : setup.model.carried) carried += tensor.bytes;
  return {setup.model.spec, setup.prompts, setup.start.position.step, setup.end.step, setup.has_tools, mib(carried, 1)};
}

RunConfig limited_to_work(RunConfig config, const Workload& workload) {
  const std::int64_t held_out = workload.prompts.held_out_count * config.validation.samples;
  config.rollout.max_sequences = std::min(config.rollout.max_sequences, samples_in_flight(config) + held_out);
  return config;
}

std::vector<std::pair<std::int64_t, std::int64_t>> roles_by_device(const RunConfig& config, std::size_t gpus) {
  std::vector<std::pair<std::int64_t, std::int64_t>> devices;
  for (const Place& place : places_of(config)) {
    const std::size_t device = gpus > 0 ? place.slot % gpus : place.slot;
    devices.resize(std::max(devices.size(), device + 1));
    ++(place.role == "trainer" ? devices[device].first : devices[device].second);
  }
  return devices;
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
    : trainer(trainer_memory(config, workload)),
      rollout(rollout_memory(config, workload)),
      head(head_memory(config, workload)) {
  const bool colocate = config.cluster.colocate;
  // The loader's buckets are gone before the first step.
  one_process = program_mib + workload.carried_mib +
                together(*this, static_cast<double>(config.trainer.ranks), static_cast<double>(config.rollout.workers),
                         colocate, {Kind::device, Kind::host});
  std::map<std::string, std::pair<double, double>> hosts;
  for (const Place& place : place_on_hosts(config).places)
    ++(place.role == "trainer" ? hosts[place.host].first : hosts[place.host].second);
  for (const auto& [host, roles] : hosts) {
    const auto [trainers, samplers] = roles;
    const double first = is_this_host(host) ? program_mib + workload.carried_mib : 0;
    fullest_host = std::max(
        fullest_host, first + together(*this, trainers, samplers, colocate, {Kind::device, Kind::host, Kind::program}));
    const auto beside = [](const RoleMemory& role) {
      return role.of(Kind::host) + role.of(Kind::program) + role.offloaded_mib;
    };
    fullest_accelerator_host =
        std::max(fullest_accelerator_host, first + trainers * beside(trainer) + samplers * beside(rollout));
  }
  for (const auto& [trainers, samplers] : roles_by_device(config, gpus)) {
    fullest_device = std::max(fullest_device, together(*this, static_cast<double>(trainers),
                                                       static_cast<double>(samplers), colocate, {Kind::device}));
  }
}

}  // namespace troupe
