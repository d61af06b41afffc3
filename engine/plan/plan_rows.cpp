#include <algorithm>
#include <atomic>
#include <limits>
#include <ranges>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/role_table.hpp>
#include <troupe/engine/plan/plan_rows.hpp>
#include <troupe/engine/sources/built_in_tasks.hpp>
#include <troupe/engine/sources/data_files.hpp>
#include <troupe/engine/sources/demonstrations.hpp>
#include <troupe/engine/sources/read_rows.hpp>
#include <troupe/engine/sources/survey.hpp>
#include <troupe/io/formats/as_written.hpp>
#include <troupe/io/terminal.hpp>

namespace troupe {
namespace {

RowStore stored(std::vector<Row> rows, const RunConfig& config, std::int64_t max_rows) {
  RowStore store(offload_folder(config));
  for (Row& row : rows | std::views::take(max_rows)) {
    if (is_supervised_learning(config)) {
      row.completion = to_text(
          row.prompt.is_string() ? Json(row.answer) : Json::array({{{"role", "assistant"}, {"content", row.answer}}}));
    }
    if (has_agent(config) && row.fields.empty()) row.fields = to_text({{"prompt", row.prompt}, {"answer", row.answer}});
    store.add(RowStore::Packed(row));
  }
  return store;
}

bool has_chats(const RowStore& rows) {
  return std::ranges::any_of(std::views::iota(std::int64_t{0}, rows.size()),
                             [&](std::int64_t row) { return rows.outline(row).shape != 0; });
}

/// Notes which stages the rows are for, as they are read. Threads share one.
class StageDemand {
 public:
  explicit StageDemand(const RunConfig& config)
      : needs_teacher_(config.algorithm.advantage == "none" && !is_supervised_learning(config)) {
    std::ranges::copy_if(RoleTable(config), std::back_inserter(stages_), [](const RoleSpec& role) {
      return role.kind == RoleKind::stage && role.head != RoleSpec::Head::value;
    });
    has_rows_ = std::vector<std::atomic<bool>>(stages_.size());
  }

  /// Returns why a row of this data source would teach nothing, or an empty text.
  std::string add_row(std::string_view source) {
    bool is_taken = false;
    for (std::size_t i = 0; i < stages_.size(); ++i) {
      if (takes(stages_[i], {.source = std::string(source)})) has_rows_[i] = is_taken = true;
    }
    if (is_taken || !needs_teacher_) return "";
    return fmt::format("no teacher is for the data source {}. Add it to the data_source of one, or leave one without",
                       to_text(source));
  }

  std::vector<std::string> warnings() const {
    std::vector<std::string> all;
    for (std::size_t i = 0; i < stages_.size(); ++i) {
      if (!has_rows_[i] && !(stages_[i].data_sources.empty() && stages_[i].other_sources.empty()))
        all.push_back(fmt::format("no row of the data is for {}. Check its data sources", stages_[i].name));
    }
    return all;
  }

 private:
  bool needs_teacher_;
  std::vector<RoleSpec> stages_;
  std::vector<std::atomic<bool>> has_rows_;
};

RowNeeds needs_of(const RunConfig& config, const Reward& own_reward, const Tools& tools,
                  const std::shared_ptr<StageDemand>& demand) {
  const auto reward = std::make_shared<const Reward>(own_reward);
  const auto objection = [reward, demand](std::string_view source, std::string_view answer) {
    const std::string untaught = demand->add_row(source);
    return untaught.empty() ? reward->objection(source, answer) : untaught;
  };
  const auto required_fields = [reward](std::string_view source) {
    std::vector<std::string> fields;
    for (const RewardPart& part : reward->parts) {
      if (part.applies_to(source)) std::ranges::copy(part.row_fields, std::back_inserter(fields));
    }
    return fields;
  };
  using Use = RowNeeds::PromptUse;
  return {reward->answer,
          reward->needs_fields || !tools.empty() || has_agent(config) || config.composition.has_stage(),
          objection,
          required_fields,
          is_supervised_learning(config),
          has_agent(config)         ? Use::none
          : tools.observing.empty() ? Use::required
                                    : Use::optional};
}

/// An agent or an environment that makes up its own tasks needs no data.
RowStore blank_rows(const RunConfig& config, const RowNeeds& needs) {
  constexpr int count = 1024;
  const RowStore::Packed blank(
      Layout(config, needs).read(Fields(Json::object(), config.source + ": a row without data.train")));
  RowStore store(offload_folder(config));
  for (int i = 0; i < count; ++i) store.add(blank);
  return store;
}

/// It has a model of its own, since a plan's moves and is replaced.
Tokenize tokenizer_of(const Plan& plan) {
  const auto model = std::make_shared<const Model>(plan.model);
  const auto encoder =
      std::make_shared<PromptEncoder>(*model, plan.tools.empty() ? Json() : plan.tools.schemas, plan.date);
  const auto demonstrations =
      is_supervised_learning(plan.config) ? std::make_shared<Demonstrations>(*encoder) : nullptr;
  const bool keeps_messages =
      !plan.tools.empty() || RoleTable(plan.config).count(RoleKind::stage) > 0 ||
      std::ranges::any_of(plan.reward.parts, [](const RewardPart& part) { return part.settings.type == "judge"; });
  return [model, encoder, demonstrations, keeps_messages, is_for_agent = has_agent(plan.config)](const Row& row) {
    Prompt prompt{.answer = row.answer,
                  .source = row.source,
                  .fields = row.fields,
                  .messages = keeps_messages ? to_text(row.prompt) : ""};
    if (demonstrations) {
      demonstrations->encode(row, prompt);
    } else if (!is_for_agent) {
      prompt.ids = encoder->prompt(row);
    }
    return prompt;
  };
}

/// Counts the rows that the run needs to know of before it starts.
void count_prompts(const Plan& plan) {
  const RunConfig& config = plan.config;
  if (config.trainer.epochs && plan.train.uncounted() > 0) {
    Terminal().line(fmt::format("tokenizing {} prompts that may be too long, to find the end of trainer.epochs",
                                plan.train.uncounted()));
    plan.train.count_all();
  }
  plan.held_out.count_all();
  for (const auto& [dataset, name] : {std::pair(&plan.train, "training"), std::pair(&plan.held_out, "held-out")}) {
    if (dataset->size() > 0 || dataset->skipped() == 0) continue;
    throw InputError("{}: all {} {} prompts are over {} tokens. Raise data.max_prompt_tokens{}", config.source,
                     dataset->skipped(), name, plan.prompt_limit,
                     is_supervised_learning(config) ? "" : ", or lower rollout.max_new_tokens");
  }
  // A resume finds its place here, where that holds up no other role.
  if (const std::int64_t trained = plan.start.position.prompts;
      trained > 0 && plan.train.uncounted() > 0 && !plan.picks) {
    PromptOrder(plan.train, config.data.shuffle, config.run.seed).at(trained - 1);
  }
}

std::int64_t prompt_limit(const RunConfig& config, const ModelSpec& spec) {
  if (has_agent(config))
    return std::max<std::int64_t>(1, context_limit(config, spec.context) - config.rollout.max_new_tokens);
  const std::int64_t room = spec.context - (is_supervised_learning(config) ? 0 : config.rollout.max_new_tokens);
  if (room < 1) {
    throw InputError(
        "{}: rollout.max_new_tokens is {}, which leaves no room for a prompt in the model's {} positions. "
        "Lower it",
        config.source, config.rollout.max_new_tokens, spec.context);
  }
  return std::min(config.data.max_prompt_tokens, room);
}

PromptSizes sizes_of(const Plan& plan) {
  constexpr std::int64_t sampled_rows = 64;
  const Dataset& data = plan.train;
  PromptSizes sizes{data.longest(), data.estimate.mean_tokens, plan.held_out.size(), plan.held_out.longest()};
  sizes.rows = data.rows();
  std::vector<Prompt> sample;
  const std::int64_t count = std::min(data.rows(), sampled_rows);
  for (std::int64_t i = 0; i < count; ++i) {
    const auto row = static_cast<std::size_t>(data.rows() * i / count);
    data.count(std::array{row});
    if (data.fits(row)) sample.push_back(data.prompt(row));
  }
  sizes.shared = sample.size() > 1 ? sizes.mean : 0;
  for (const Prompt& prompt : sample) {
    sizes.shared =
        std::min(sizes.shared, std::ranges::mismatch(prompt.ids, sample.front().ids).in1 - prompt.ids.begin());
    for (const Trajectory& given : prompt.samples) sizes.mean_trained += std::ranges::count(given.loss_mask, 1);
  }
  sizes.mean_trained = sample.empty() ? plan.prompt_limit : sizes.mean_trained / std::ssize(sample);
  // A program's source, an agent or an environment may give any prompt within the limit.
  if (plan.picks || plan.agent || !plan.tools.observing.empty()) sizes.longest = plan.prompt_limit;
  if (data.rows() == 0 || plan.agent) sizes.mean = plan.prompt_limit;
  return sizes;
}

}  // namespace

Rows read_run_rows(const RunConfig& config, const RewardFunction& own_reward, const Tools& tools) {
  const bool built_in = !config.data.task.empty();
  const bool lacks_data =
      !built_in && config.data.train.empty() && RoleTable(config).first(RoleKind::source) == nullptr;
  if (lacks_data && !has_agent(config) && tools.observing.empty())
    throw InputError("{}: there is no data. Set data.train to a file of prompts, or data.task", config.source);
  const bool is_set = !config.reward.type.empty() || !config.reward.parts.text.empty();
  const bool roles_score = std::ranges::any_of(config.composition.roles, &RoleSpec::gives_rewards);
  const bool others_score =
      roles_score || !tools.stateful.empty() || (has_agent(config) && config.algorithm.advantage != "none");
  TaskData task = built_in ? make_task(config.data.task, config.run.seed)
                           : TaskData{.reward = {[](const Completion&) { return 0.0; }}};
  const bool has_reward = !is_supervised_learning(config) &&
                          (own_reward || is_set || built_in || others_score || config.algorithm.advantage != "none");
  if (has_reward && own_reward) {
    task.reward = {.score = own_reward, .needs_fields = true};
  } else if (has_reward && (is_set || (!built_in && !others_score))) {
    task.reward = make_reward(config);
  }
  const auto demand = std::make_shared<StageDemand>(config);
  const RowNeeds needs = needs_of(config, task.reward, tools, demand);
  const std::int64_t all = std::numeric_limits<std::int64_t>::max();
  const std::int64_t held_out = config.validation.max_prompts.value_or(all);
  const auto rows_of = [&](RowStore train_rows, RowStore held_out_rows) {
    return Rows{std::move(train_rows),
                std::move(held_out_rows),
                task.reward,
                has_reward,
                needs,
                demand->warnings(),
                has_reward && !own_reward && !is_set && !built_in && !roles_score};
  };
  if (built_in) {
    for (const Row& row : task.train) {
      if (const std::string objection = needs.objection(row.source, row.answer); !objection.empty())
        throw InputError("{}: {}", row.where, objection);
    }
    return rows_of(stored(task.train, config, all), stored(task.held_out, config, held_out));
  }
  const auto train_from = training_files(config.data), held_out_from = held_out_files(config.data);
  // The training rows come first, so that a fault in those is the one that is named.
  RowStore train = lacks_data ? blank_rows(config, needs) : read_rows(train_from, config, needs);
  return rows_of(std::move(train), read_rows(held_out_from, config, needs, held_out));
}

void add_prompts(Plan& plan, Rows rows) {
  const RunConfig& config = plan.config;
  plan.warnings = std::move(rows.warnings);
  plan.needs_agents_score = rows.needs_agents_score;
  plan.prompt_limit = prompt_limit(config, plan.model.spec);
  const Tokenize tokenize = tokenizer_of(plan);
  plan.train = survey(std::move(rows.train), tokenize, plan.prompt_limit);
  plan.held_out = survey(std::move(rows.held_out), tokenize, plan.prompt_limit);
  if (RoleTable(config).first(RoleKind::source) != nullptr) {
    const auto parse = [layout = Layout(config, rows.needs), tokenize](std::string_view json,
                                                                       const std::string& where) {
      const Fields row(parse_as_written(json, where), where);
      if (!row.object().is_object()) throw InputError("{}: a row must be a JSON object", where);
      Layout own = layout;
      own.settle(row);
      Row read = own.read(row);
      // The template takes plain numbers, as it gets them from a stored row.
      read.prompt = parse_json(json_as_written(read.prompt), where);
      return tokenize(read);
    };
    plan.picks = {plan.train,
                  parse,
                  plan.prompt_limit,
                  plan.model.spec.context,
                  plan.model.spec.vocabulary,
                  is_supervised_learning(config),
                  has_agent(config)};
  }
  count_prompts(plan);
  plan.prompts = sizes_of(plan);
}

bool has_chats(const Rows& rows) { return has_chats(rows.train) || has_chats(rows.held_out); }

}  // namespace troupe
