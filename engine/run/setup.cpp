#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/run/setup.hpp>

namespace troupe {

SetupText text_of(const Setup& setup) {
  const auto& [config, model, start, end, kv_pages, has_held_out] = setup;
  return {to_text(to_run_file(config)), text_of(model), start, end, kv_pages, has_held_out};
}

Setup setup_from(const SetupText& text) {
  const auto& [config, model, start, end, kv_pages, has_held_out] = text;
  return {
      from_run_file(parse_json(config, "the job's settings")), model_from(model), start, end, kv_pages, has_held_out};
}

}  // namespace troupe
