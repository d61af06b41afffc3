#include <algorithm>
#include <functional>
#include <numeric>

#include <fmt/ranges.h>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/config/keys.hpp>
#include <troupe/engine/memory/fit.hpp>
#include <troupe/engine/memory/sizing.hpp>
#include <troupe/engine/rollout/kv_budget.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/memory.hpp>
#include <troupe/models/share.hpp>

namespace troupe {
namespace {

using Change = std::function<void(RunConfig&)>;

// No change that is suggested leaves a sampler room for fewer.
constexpr double fewest_sequences = 8;

/// Some memory that the run has to fit in.
struct Limit {
  std::string_view of;
  double needed_mib, mib;

  bool holds() const { return needed_mib <= usable_share * mib; }
};

std::vector<Limit> limits_of(const RunConfig& config, const MemoryEstimate& estimate, const Hardware& hardware) {
  const double host = hardware.host_mib();
  if (!hardware.device_gib)
    return {{"a host", config.cluster.hosts.empty() ? estimate.one_process : estimate.fullest_host, host}};
  std::vector<Limit> limits{{"a device", estimate.fullest_device, *hardware.device_gib * 1024}};
  if (hardware.host_gib) limits.push_back({"a host", estimate.fullest_accelerator_host, host});
  return limits;
}

/// Returns the config with the sampler's size for the device that leaves it the least, as if no other program used any.
RunConfig sized_for(const RunConfig& config, const Workload& workload, const Hardware& hardware) {
  std::vector<RunConfig> by_device;
  // Without a figure to plan for, the cache gets its smallest size.
  const double mib = hardware.device_gib.value_or(0) * 1024;
  for (const std::vector<RoleSpec>& workers : roles_by_device(config, hardware.gpus)) {
    GpuShare share{mib, mib, std::ranges::count(workers, RoleKind::trainer, &RoleSpec::kind),
                   std::ranges::count_if(workers, samples, &RoleSpec::kind)};
    for (const RoleSpec& worker : workers) {
      if (worker.kind == RoleKind::stage)
        share.free_mib -= role_memory(config, workload, worker).of(MemoryUse::Kind::device);
    }
    if (share.samplers > 0) by_device.push_back(sized_for(config, workload, share));
  }
  if (by_device.empty()) return config;
  return std::ranges::min(by_device, {}, [](const RunConfig& sized) { return sized.rollout.kv_cache_mib; });
}

/// Says what is left to try, some of which changes the result.
std::string last_resorts(const RunConfig& config, const MemoryEstimate& estimate, const Hardware& hardware) {
  for (const RoleSpec& role : RoleTable(config)) {
    if (role.kind != RoleKind::sampler && role.model.empty()) continue;
    if (estimate.roles.at(role.name).of("weights") <= usable_share * limits_of(config, estimate, hardware).front().mib)
      continue;
    if (role.model.empty())
      return "A sampler's weights alone are too much. Try rollout.tensor_parallel, or rollout.dtype bfloat16";
    return fmt::format("Each worker of {} holds the whole model, and that alone is too much", role.name);
  }
  std::vector<std::string_view> keys;
  if (config.lora.rank == 0) keys.emplace_back("lora.rank");
  if (config.model.dtype == "float32") keys.emplace_back("model.dtype bfloat16");
  if (config.trainer.tensor_parallel == 1) keys.emplace_back("trainer.tensor_parallel");
  keys.emplace_back("more cluster.hosts");
  return fmt::format("Try {}, or a smaller model", fmt::join(keys, ", "));
}

void add(std::vector<std::string>& list, const char* entry) {
  if (!lists(list, entry)) list.emplace_back(entry);
}

/// The changes are in order, from those that cost next to nothing to those that cost much time or more devices.
std::vector<Change> changes_for(const RunConfig& given, const Workload& workload, const Hardware& hardware) {
  const auto tokens = [](std::int64_t most) {
    return [most](RunConfig& c) { c.trainer.micro_batch_tokens = std::min(c.trainer.micro_batch_tokens, most); };
  };
  std::vector<Change> changes{
      [](RunConfig& c) { c.trainer.gradient_as_bucket_view = true; },
      [](RunConfig& c) { add(c.trainer.activation_checkpointing, "norms"); },
      [](RunConfig& c) { c.trainer.shard = c.trainer.shard == "none" ? "optimizer" : c.trainer.shard; },
      tokens(2048),
      [](RunConfig& c) { c.trainer.shard = "full"; },
      [](RunConfig& c) { c.trainer.activation_checkpointing = {"layer"}; },
      [](RunConfig& c) { add(c.trainer.offload, "optimizer"); },
      tokens(1024),
      [](RunConfig& c) { add(c.rollout.offload, "parameters"); },
  };
  const double sequence = kv_sequence_mib(workload.spec, given, workload.prompts.longest_of_all());
  for (const double sequences : {4 * fewest_sequences, fewest_sequences}) {
    changes.emplace_back([=](RunConfig& c) {
      c.rollout.kv_cache_mib = std::min(c.rollout.kv_cache_mib, std::ceil(sequences * sequence));
    });
  }
  changes.emplace_back(tokens(256));
  changes.emplace_back([](RunConfig& c) { c.rollout.update_in_place = true; });
  changes.emplace_back([&workload](RunConfig& c) {
    if (workload.spec.routing.layers > 0 && c.trainer.expert_parallel == 1)
      c.trainer.expert_parallel = std::gcd(workload.spec.routing.experts, c.trainer.ranks / c.trainer.tensor_parallel);
  });
  if (!hardware.device_gib || hardware.gpus > 0) {
    changes.emplace_back([](RunConfig& c) {
      c.cluster.colocate = true;
      c.trainer.offload = {"parameters", "optimizer"};
      c.rollout.offload = {"parameters", "kv_cache"};
    });
    return changes;
  }
  for (std::int64_t ranks = 2 * given.rollout.tensor_parallel;
       ranks <= 8 && indivisible_heads(workload.spec) % ranks == 0; ranks *= 2) {
    changes.emplace_back([ranks](RunConfig& c) {
      c.rollout.tensor_parallel = ranks;
      c.cluster.devices_per_host.reset();
    });
  }
  for (std::int64_t ranks = 2 * given.trainer.ranks; ranks <= 1024; ranks *= 2) {
    changes.emplace_back([ranks](RunConfig& c) {
      c.trainer.ranks = ranks;
      c.cluster.devices_per_host.reset();
    });
  }
  return changes;
}

std::vector<std::string> assignments(RunConfig from, RunConfig to) {
  const std::vector<Key> before = keys_of(from), after = keys_of(to);
  std::vector<std::string> all;
  for (std::size_t i = 0; i < before.size(); ++i) {
    const Json value = after[i].get();
    if (value != before[i].get())
      all.push_back(fmt::format("{}={}", after[i].name, value.is_string() ? value.get<std::string>() : to_text(value)));
  }
  return all;
}

std::string describe(std::string_view name, const RoleMemory& role) {
  std::vector<std::string> parts;
  for (const MemoryUse& use : role.uses) {
    if (use.mib >= 0.5) parts.push_back(fmt::format("{} {:.0f}", use.what, use.mib));
  }
  return fmt::format("  {:<16}{:8.0f}  {}{}\n", name, role.total(), fmt::join(parts, ", "),
                     role.offloaded_mib >= 0.5 ? fmt::format("; and {:.0f} offloaded", role.offloaded_mib) : "");
}

std::string describe_sampler(const RunConfig& given, const RunConfig& sized) {
  const auto origin = [](bool is_auto) { return is_auto ? " (auto)" : ""; };
  std::string text = fmt::format("sampler rollout.kv_cache_mib {}{}, rollout.max_sequences {}{}\n",
                                 sized.rollout.kv_cache_mib, origin(given.rollout.kv_cache_mib == 0),
                                 sized.rollout.max_sequences, origin(given.rollout.max_sequences == 0));
  if (sized.rollout.update_in_place != given.rollout.update_in_place)
    text += "        it updates its weights in place, since a second copy leaves too little\n";
  if (const std::string warning = few_in_flight_warning(sized); !warning.empty()) text += "warning: " + warning + '\n';
  return text;
}

}  // namespace

double Hardware::host_mib() const { return host_gib ? *host_gib * 1024 : host_memory_mib(); }

std::optional<std::vector<std::string>> settings_to_fit(const RunConfig& config, const Workload& workload,
                                                        const Hardware& hardware) {
  const auto with = [&](const std::vector<Change>& changes) {
    RunConfig changed = config;
    for (const Change& change : changes) change(changed);
    return changed;
  };
  const auto fits = [&](const std::vector<Change>& changes) {
    RunConfig changed = with(changes);
    const double sequence = kv_sequence_mib(workload.spec, changed, workload.prompts.longest_of_all());
    size_sampler(changed.rollout, fewest_sequences * sequence + 1, sequence);
    return std::ranges::all_of(limits_of(changed, MemoryEstimate(changed, workload, hardware.gpus), hardware),
                               &Limit::holds);
  };
  std::vector<Change> chosen;
  for (const Change& change : changes_for(config, workload, hardware)) {
    if (!fits(chosen)) chosen.push_back(change);
  }
  if (!fits(chosen)) return std::nullopt;
  // Then it leaves out what it can, the dearest first.
  for (auto i = std::ssize(chosen) - 1; i >= 0; --i) {
    std::vector<Change> fewer = chosen;
    fewer.erase(fewer.begin() + i);
    if (fits(fewer)) chosen = std::move(fewer);
  }
  return assignments(config, with(chosen));
}

std::string describe_memory(const RunConfig& config, const Workload& workload, const Hardware& hardware) {
  const RunConfig sized = sized_for(config, workload, hardware);
  const MemoryEstimate estimate(sized, workload, hardware.gpus);
  std::string text = "memory  peak MiB of each process, if all completions run to their limit\n";
  for (const RoleSpec& role : RoleTable(config).by_device()) {
    // A follower takes what its sampler's first rank does.
    if (role.kind != RoleKind::reward && role.kind != RoleKind::follower)
      text += describe(fmt::format("{} x {}", role.name, role.count), estimate.roles.at(role.name));
  }
  text += describe("process 0", estimate.head);
  const auto total = [&](std::string_view name, double mib, std::string_view what) {
    text += fmt::format("  {:<16}{:8.0f}  {}\n", name, mib, what);
  };
  if (uses_gpu(config) || hardware.device_gib) {
    total("a device", estimate.fullest_device, "the fullest: its tensors and buckets, without CUDA's own");
    total("a host", estimate.fullest_accelerator_host, "the fullest: those, and what is offloaded");
  } else {
    RunConfig alone = config;
    alone.cluster.is_one_process = true;
    const double recorded = recording_size(alone, workload, hardware.host_mib()).mib(workload.spec);
    if (config.cluster.hosts.empty()) {
      total("troupe train", estimate.one_process + recorded,
            recorded < 0.5 ? "all roles in one process"
                           : fmt::format("all roles in one process, with {:.0f} of recorded products", recorded));
    }
    total("troupe launch", estimate.fullest_host, "the fullest host");
  }

  if (uses_gpu(config) && !hardware.device_gib) return text + "This host has no GPU to compare with. Give --device-gib";
  if (uses_gpu(config) && !is_supervised_learning(config)) text += describe_sampler(config, sized);
  std::vector<std::string> rooms;
  const std::vector<Limit> limits = limits_of(config, estimate, hardware);
  const bool fits = std::ranges::all_of(limits, &Limit::holds);
  for (const Limit& limit : limits) {
    if (limit.holds() == fits) rooms.push_back(fmt::format("{} of {:.1f} GiB", limit.of, limit.mib / 1024));
  }
  text += fmt::format("It {} in {:.0f}% of {}", fits ? "fits" : "does not fit", 100 * usable_share,
                      fmt::join(rooms, " and "));
  const bool is_local = !hardware.device_gib && config.cluster.hosts.empty();
  if (fits && is_local && estimate.fullest_host > usable_share * hardware.host_mib())
    return text + " under troupe train, but troupe launch needs more";
  if (fits) return text;
  const auto settings = settings_to_fit(config, workload, hardware);
  if (!settings)
    return fmt::format("{}, and no layout that Troupe tried does. {}", text, last_resorts(config, estimate, hardware));
  return fmt::format("{}. It would with:\n  --set '{}'", text, fmt::join(*settings, "' --set '"));
}

}  // namespace troupe
