// This file has the commands that run a model without training it.

#include "commands.hpp"
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/inference/inference.hpp>
#include <troupe/engine/plan/plan.hpp>
#include <troupe/engine/sources/data_files.hpp>
#include <troupe/engine/sources/layout.hpp>
#include <troupe/engine/sources/read_rows.hpp>
#include <troupe/io/formats/as_written.hpp>
#include <troupe/io/terminal.hpp>
#include <troupe/io/text/template_arguments.hpp>
#include <troupe/kernels/cpu/allocator.hpp>
#include <troupe/kernels/cpu/cores.hpp>

namespace troupe::cli {

Model open_for_inference(const ModelArguments& arguments) {
  const std::string &name = arguments.model, &variables = arguments.config.model.template_arguments.text;
  if (!variables.empty())
    check_template_arguments(parse_json(variables, "--template-arguments"), "--template-arguments");
  use_caching_allocator();
  use_threads(available_cores());
  return open_named_model(name.starts_with('~') ? resolve_path(name, ".").string() : name, arguments.config.model);
}

c10::Device device_for_inference(RunConfig& config) {
  choose_device(config);
  const OpenDevice opened = open_device(config, 0);
  for (const std::string& warning : opened.warnings) Terminal().line("warning: " + warning);
  return opened.device;
}

namespace {

std::vector<Row> rows_of(const GenerateArguments& arguments) {
  std::vector<Row> rows;
  if (!arguments.data.empty()) {
    const RowStore file = read_rows({arguments.data}, arguments.config, {});
    for (std::int64_t row = 0; row < file.size(); ++row) rows.push_back(file.at(row));
  }
  for (const std::string& prompt : arguments.prompts) rows.push_back({prompt, "", "--prompt"});
  if (rows.empty()) throw InputError("there is no prompt. Give --prompt TEXT or --data FILE.jsonl");
  for (Row& row : rows) {
    if (arguments.chat && row.prompt.is_string())
      row.prompt = Json::array({{{"role", "user"}, {"content", row.prompt}}});
  }
  return rows;
}

}  // namespace

int generate(const GenerateArguments& arguments) {
  if (arguments.temperature > 0 && arguments.temperature < lowest_temperature) {
    throw InputError("--temperature is under {}. Use 0 for the likeliest token", lowest_temperature);
  }
  const std::vector<Row> rows = rows_of(arguments);
  RunConfig config = arguments.config;
  const c10::Device device = device_for_inference(config);
  Model model = open_for_inference(arguments);
  if (std::ranges::any_of(rows, [](const Row& row) { return row.prompt.is_array(); })) add_end_of_turn(model);
  const bool several = rows.size() > 1 || arguments.config.algorithm.group_size > 1;
  troupe::generate(model, rows, config, device, arguments.temperature, [&](const Group& group) {
    for (std::size_t i = 0; i < group.samples.size(); ++i) {
      const Trajectory& sample = group.samples[i];
      if (arguments.json) {
        print_json({{"row", group.task.row},
                    {"sample", i},
                    {"text", sample.text},
                    {"stop", name_of(sample.stop)},
                    {"prompt_ids", group.task.prompt},
                    {"completion_ids", sample.tokens},
                    {"logprobs", sample.logprobs}});
      } else {
        print(several ? fmt::format("--- row {}, sample {}\n{}", group.task.row, i, sample.text) : sample.text);
      }
    }
  });
  return 0;
}

int logprobs(const ModelArguments& arguments) {
  std::vector<Row> rows;
  read_jsonl(arguments.data, [&](const JsonRow& line) {
    constexpr std::string_view mend = R"(Give each row a "prompt" and a "completion")";
    rows.push_back({prompt_of(line, "prompt", mend), line.field_as_written("completion", mend), line.where});
    Fields fields(parse_as_written(line.text, line.where), line.where);
    if (rows.back().prompt.is_array()) rows.back().template_arguments = template_arguments_of(fields);
  });
  RunConfig config = arguments.config;
  const c10::Device device = device_for_inference(config);
  score_texts(open_for_inference(arguments), rows, config, device, arguments.temperature, [](const ScoredText& text) {
    print_json({{"prompt_ids", text.prompt_ids}, {"completion_ids", text.completion_ids}, {"logprobs", text.logprobs}});
  });
  return 0;
}

}  // namespace troupe::cli
