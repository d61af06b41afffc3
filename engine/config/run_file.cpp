#include <algorithm>
#include <numeric>
#include <ranges>

#include <fmt/ranges.h>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/config/keys.hpp>
#include <troupe/engine/config/peer_names.hpp>
#include <troupe/engine/config/role_table.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/config/sections/locate.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/formats/text_reader.hpp>
#include <troupe/io/limits.hpp>

namespace troupe {
namespace {

constexpr std::int64_t default_steps = 100;
// This is Linux's own limit.
constexpr std::size_t max_path_bytes = 4096;

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

/// Returns a name's initials, such as "lr" for "learning_rate".
std::string initials(std::string_view leaf) {
  std::string letters;
  for (std::size_t i = 0; i < leaf.size(); ++i) {
    if (i == 0 || leaf[i - 1] == '_') letters += leaf[i];
  }
  return letters;
}

const Key& find_key(const std::vector<Key>& keys, std::string_view name, std::string_view where) {
  if (const auto found = std::ranges::find(keys, name, &Key::name); found != keys.end()) return *found;
  name = name.substr(0, 100);
  if (const std::string_view reason = why_no_counterpart(name); !reason.empty())
    throw InputError("{}: unknown key {}. Leave it out: {}", where, to_text(name), reason);
  if (const std::string_view key = counterpart_of(name); !key.empty()) {
    throw InputError("{}: unknown key {}. Its counterpart here is \"{}\"; docs/coming-from.md has the differences",
                     where, to_text(name), key);
  }
  // Initials, and a key that only one section has, are as near as a slip of one letter.
  const std::string_view leaf = name.substr(name.find('.') + 1);
  const bool unique = std::ranges::count(keys, leaf, &Key::leaf) == 1;
  const auto distance = [&](const Key& key) {
    const bool near = (unique && key.leaf() == leaf) || name == key.section() + '.' + initials(key.leaf());
    return near ? 1 : edit_distance(name, key.name);
  };
  const Key& nearest = *std::ranges::min_element(keys, {}, distance);
  // A key that shares little more than the section would only mislead.
  if (distance(nearest) > std::max<std::size_t>(2, (name.size() - name.rfind('.')) / 2)) {
    throw InputError(
        "{}: unknown key {}. docs/run-file.md lists all, and troupe import translates those of verl and TRL", where,
        to_text(name));
  }
  throw InputError("{}: unknown key {}. The nearest is \"{}\"; docs/run-file.md lists all", where, to_text(name),
                   nearest.name);
}

void set_checked(const Key& key, const Json& value, std::string_view where) {
  if (key.set(value)) return;
  const std::string_view hint = hint_for_peer_value(key.name);
  throw InputError("{}: {} is {}, but must be {}{}{}", where, key.name, to_text(value).substr(0, 200), key.accepts(),
                   hint.empty() ? "" : "; ", hint);
}

/// Sets the key `name`, or nothing for a section without keys. Its relative paths start at `base`.
void apply(const std::vector<Key>& keys, const std::string& name, const Json& value, const fs::path& base,
           std::string_view where) {
  if (std::ranges::any_of(keys, [&](const Key& key) { return key.section() == name; })) {
    if (value.is_object()) return;
    throw InputError("{}: \"{}\" must be an object of keys, in {{ }}", where, name);
  }
  const Key& key = find_key(keys, name, where);
  Json prepared = value;
  if (key.rule.prepare && !value.is_null()) key.rule.prepare(prepared, base, where);
  set_checked(key, prepared, where);
  if (key.rule.text == Rule::Text::plain || value.is_null()) return;
  std::string& text = *std::get<std::string*>(key.field);
  const fs::path path = path_setting(text, base, key.name, where);
  Json word = text;
  locate_folder_or_name(word, base);
  text = key.rule.text == Rule::Text::path ? path.string() : word.get<std::string>();
}

/// A program may have set relative ones, which would mean something else in a checkpoint's config.json.
void anchor_paths(RunConfig& config) {
  const std::vector<Key> keys = keys_of(config);
  for (const Key& key : keys) {
    if (const Json value = key.get(); value != key.fallback)
      apply(keys, std::string(key.name), value, {}, config.source);
  }
}

/// A key or a section, and what a run file or --set gives it.
struct Setting {
  std::string name;
  Json value;
};

/// Appends the setting, or each key if it is a section with some. verl's sections count too, so that each of their
/// settings gets its counterpart named.
void add_keys(std::vector<Setting>& settings, const std::string& name, const Json& value) {
  if (!value.is_object() || value.empty() || (name.find('.') != std::string::npos && !is_verl_section(name)))
    return settings.push_back({name, value});
  for (const auto& [leaf, member] : value.items()) add_keys(settings, fmt::format("{}.{}", name, leaf), member);
}

/// Gathers the faults of all settings, so that one round mends them.
class Faults {
 public:
  /// A later setting of the same name takes the place of an earlier one, and so of its fault.
  void attempt(const std::string& name, const std::function<void()>& action) {
    if (faults_.size() >= max_faults) return;
    std::erase_if(faults_, [&](const auto& fault) { return fault.first == name; });
    try {
      action();
    } catch (const InputError& error) {
      faults_.emplace_back(name, error.what());
    }
  }

  void raise() const {
    if (!faults_.empty()) throw InputError("{}", fmt::join(std::views::values(faults_), "\n"));
  }

 private:
  static constexpr std::size_t max_faults = 50;

  std::vector<std::pair<std::string, std::string>> faults_;
};

Setting parse_override(const std::vector<Key>& keys, const std::string& assignment) {
  const auto equals = assignment.find('=');
  if (equals == std::string::npos) throw InputError("--set {}: write it as key.path=value", assignment);
  const std::string name = assignment.substr(0, equals), text = assignment.substr(equals + 1);
  Json value = Json::accept(text) ? parse_json(text, "--set") : Json(text);
  // A folder named 7 or a pattern of 42 is still a string.
  const auto key = std::ranges::find(keys, name, &Key::name);
  if (key != keys.end() && std::holds_alternative<std::string*>(key->field) && !value.is_string() && !value.is_null()) {
    value = text;
  }
  // The name may stand for one member of a key that holds an object, as in
  // model.template_arguments.enable_thinking=false.
  const auto dot = name.find('.', name.find('.') + 1);
  const auto whole = std::ranges::find(keys, name.substr(0, dot), &Key::name);
  if (key == keys.end() && whole != keys.end() && name.find('.', dot + 1) == std::string::npos &&
      std::holds_alternative<JsonSetting*>(whole->field) && !whole->rule.list) {
    Json object = whole->get();
    object[name.substr(dot + 1)] = value;
    return {name.substr(0, dot), object};
  }
  return {name, value};
}

void check_mesh(const RunConfig::Trainer& trainer, const Require& require) {
  for (const auto& [key, count] : {std::pair("", std::int64_t{1}),
                                   {" times trainer.context_parallel", trainer.context_parallel},
                                   {" times trainer.expert_parallel", trainer.expert_parallel}}) {
    require(
        trainer.ranks % (trainer.tensor_parallel * count) == 0,
        fmt::format(
            "trainer.ranks counts all trainers, and {} is no multiple of trainer.tensor_parallel {}{}. Change either",
            trainer.ranks, trainer.tensor_parallel, count > 1 ? fmt::format("{} {}", key, count) : ""));
  }
}

}  // namespace

std::string path_setting(const std::string& text, const fs::path& base, std::string_view key, std::string_view where) {
  if (text.size() > max_path_bytes || text.find('\0') != std::string::npos) {
    throw InputError("{}: {} must be a path of up to {} bytes, without a NUL", where, key, max_path_bytes);
  }
  return resolve_path(text, base);
}

RunConfig::RunConfig() {
  for (const Key& key : keys_of(*this)) key.set(nullptr);
}

RunConfig read_run_file(const fs::path& path, const std::vector<std::string>& overrides) {
  Json file = parse_typed_object(read_text(path, max_json_bytes), path.string());
  if (const Json version = file.value("format_version", Json(config_format_version));
      version != config_format_version) {
    throw InputError("{}", unknown_version(path, version, config_format_version));
  }
  file.erase("format_version");
  file.erase("$schema");

  RunConfig config;
  config.source = path;
  const std::vector<Key> keys = keys_of(config);
  const fs::path base = fs::absolute(path).parent_path();
  Faults faults;
  const auto set = [&](const std::string& name, const Json& value, const fs::path& from, std::string_view where) {
    std::vector<Setting> settings;
    add_keys(settings, name, value);
    for (const Setting& one : settings)
      faults.attempt(one.name, [&] { apply(keys, one.name, one.value, from, where); });
  };
  for (const auto& [name, value] : file.items()) set(name, value, base, config.source);
  for (const std::string& assignment : overrides) {
    faults.attempt(assignment, [&] {
      const auto [name, value] = parse_override(keys, assignment);
      set(name, value, fs::current_path(), "--set");
    });
  }
  faults.raise();
  if (config.run.dir.empty()) config.run.dir = resolve_path(("runs" / path.stem()).string(), base);
  return config;
}

void check_keys(RunConfig& config) {
  for (const Key& key : keys_of(config)) set_checked(key, key.get(), config.source);
}

RunConfig completed(RunConfig config) {
  check_keys(config);
  anchor_paths(config);
  const Require require{config.source};
  complete(config.model, require);
  complete(config.data, require);
  complete(config.reward, require);
  complete(config.tools, require);
  complete_algorithm(config, require);
  complete_agent(config, require);
  require(!config.run.dir.empty(), "run.dir is missing. Set it to the folder for the results");
  require(!config.trainer.steps || !config.trainer.epochs,
          "set trainer.steps or trainer.epochs, and the other to null");
  require(config.trainer.warmup_steps == 0 || config.trainer.warmup_ratio == 0,
          "set trainer.warmup_steps or trainer.warmup_ratio, and not both");
  if (!config.trainer.epochs) config.trainer.steps = config.trainer.steps.value_or(default_steps);

  const std::int64_t every = config.sync.every_steps;
  const std::int64_t staleness = config.sync.max_staleness.value_or(every + 1);
  require(staleness >= every - 1,
          fmt::format("with sync.every_steps {}, sync.max_staleness must be at least {}: the last "
                      "step before a sync has no newer samples",
                      every, every - 1));
  config.sync.max_staleness = staleness;
  choose_device(config);

  check_mesh(config.trainer, require);
  require(config.lora.rank > 0 || config.lora == RunConfig().lora,
          "the other lora keys need lora.rank. Set it above 0");
  if (config.cluster.colocate && config.trainer.offload.empty()) config.trainer.offload = {"parameters", "optimizer"};
  if (config.cluster.colocate && config.rollout.offload.empty()) config.rollout.offload = {"parameters", "kv_cache"};

  require(!config.cluster.ssh.empty(), R"(cluster.ssh is empty. Give a command, such as ["ssh", "-p", "2222"])");
  for (const std::string& host : config.cluster.hosts) {
    require(is_host_name(host),
            fmt::format("{} in cluster.hosts is no host name. Give each host an entry of its own", to_text(host)));
  }
  const RoleTable checked(config);
  return config;
}

Json to_run_file(RunConfig config) {
  // The file is stored in the run folder, and with this path a copy of the folder is a run of its own.
  config.run.dir = ".";
  Json file{{"format_version", config_format_version}};
  for (const Key& key : keys_of(config)) file[key.section()][key.leaf()] = key.get();
  return file;
}

bool runs_own_code(const RunConfig& config) {
  const auto& reward = config.reward;
  const auto& tools = config.tools;
  return has_agent(config) || !config.composition.roles.empty() || !reward.url.empty() || !reward.command.empty() ||
         !tools.command.empty() ||
         !(reward.path + reward.module + reward.parts.text + tools.path + tools.module).empty();
}

bool has_private_errors(const RunConfig& config, std::string_view role) {
  return role == reward_role || role == "tool" || role == "agent" || role == "gateway" ||
         std::ranges::count(config.composition.roles, role, &RoleSpec::name) > 0;
}

void write_run_file(const fs::path& path, const RunConfig& config) {
  write_file(path, to_text(to_run_file(config), 2) + '\n',
             runs_own_code(config) ? File::Mode::secret : File::Mode::replace);
}

RunConfig from_run_file(const Json& file) {
  RunConfig config;
  for (const Key& key : keys_of(config)) set_checked(key, file.at(key.section()).at(key.leaf()), config.source);
  return config;
}

std::vector<std::string> breaking_changes(RunConfig before, RunConfig now) {
  // A stored file may leave keys of the algorithm unset.
  before.algorithm = with_preset(before);
  now.algorithm = with_preset(now);
  const std::vector<Key> old_keys = keys_of(before), new_keys = keys_of(now);
  std::vector<std::string> changes;
  for (std::size_t i = 0; i < old_keys.size(); ++i) {
    const Json was = old_keys[i].get(), is = new_keys[i].get();
    if (old_keys[i].resume == Key::Resume::same && was != is) {
      changes.push_back(fmt::format("{}: {} -> {}", old_keys[i].name, to_text(was), to_text(is)));
    }
  }
  return changes;
}

}  // namespace troupe
