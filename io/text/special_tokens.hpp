#pragma once

#include <string>

#include <troupe/io/text/model_files.hpp>

/// These functions return what the files beside tokenizer.json say about its tokens, read as transformers reads them.
/// Both throw InputError.
namespace troupe {

/// Returns an object from names such as `eos_token` to the tokens' text.
Json named_tokens(const ModelFiles& files);

/// Returns the tokens that transformers adds to tokenizer.json, for Tokenizer::from_json(). It is a JSON list as text,
/// in the form of that file's `added_tokens`, without ids. One with "if_new" changes nothing in a token that was added
/// before.
std::string declared_tokens(const ModelFiles& files);

}  // namespace troupe
