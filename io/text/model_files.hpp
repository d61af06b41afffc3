#pragma once

#include <array>

namespace troupe {

/// What is read of a model beside its config and weights, where it has them.
inline constexpr std::array text_files = {"generation_config.json", "tokenizer.json",
                                          "tokenizer_config.json",  "special_tokens_map.json",
                                          "chat_template.jinja",    "additional_chat_templates/tool_use.jinja"};

/// What other programs' tokenizers read, and is not downloaded. A model that is written keeps them.
inline constexpr std::array foreign_text_files = {"added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model"};

}  // namespace troupe
