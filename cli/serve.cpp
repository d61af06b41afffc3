#include "commands.hpp"
#include <troupe/engine/gateway/gateway.hpp>
#include <troupe/engine/gateway/keys.hpp>
#include <troupe/engine/inference/serving.hpp>
#include <troupe/io/formats/text_reader.hpp>
#include <troupe/io/signals.hpp>
#include <troupe/io/subprocess.hpp>
#include <troupe/io/terminal.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe::cli {
namespace {

/// Returns the key in the file. A file that does not exist gets a new key.
std::string key_in(const fs::path& path) {
  constexpr std::size_t min_bytes = 16, max_bytes = 1024;
  if (!fs::exists(path)) write_file(path, make_key() + '\n', File::Mode::secret);
  const std::string key(trim(read_text(path, max_bytes)));
  if (key.size() >= min_bytes && std::ranges::all_of(key, [](char letter) { return letter > ' ' && letter <= '~'; }))
    return key;
  throw InputError("{} must hold one key of at least {} ASCII characters, without spaces. Remove it to get a new one",
                   path.string(), min_bytes);
}

}  // namespace

int serve(const ServeArguments& arguments) {
  RunConfig config = arguments.config;
  config.source = "serve";
  config.model.path = arguments.model;
  Gateway::check(config.gateway);
  const std::string key = arguments.key_file.empty() ? make_key() : key_in(arguments.key_file);
  const c10::Device device = device_for_inference(config);
  Model model = open_for_inference(arguments);
  add_end_of_turn(model);
  std::optional<StopSignals> signals;
  const auto listening = [&](const std::string& url) {
    const std::string shown =
        arguments.key_file.empty()
            ? key
            : fmt::format("\"$(tr -cd '!-~' < {})\"", shell_quoted(fs::absolute(arguments.key_file).string()));
    Terminal().line(fmt::format("serving {} until Ctrl-C. A client needs these variables:", arguments.model));
    print(
        fmt::format("export OPENAI_BASE_URL={0}/v1\nexport OPENAI_API_KEY={1}\nexport ANTHROPIC_BASE_URL={0}\nexport "
                    "ANTHROPIC_API_KEY={1}",
                    url, shown));
  };
  // Until the model is loaded, a signal ends the process at once.
  const auto is_over = [&] {
    if (!signals) signals.emplace();
    return StopSignals::received() != 0;
  };
  troupe::serve(model, config, device, key,
                {listening, [](const std::string& text) { Terminal().line("warning: " + text); }, is_over});
  return 0;
}

}  // namespace troupe::cli
